"""Readings over time to verdicts, order and the resume point. Pure: no disk and no clock."""
