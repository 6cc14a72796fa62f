"""Turns snapshots, policy, free space and the time into a plan. Pure: no disk and no clock."""
