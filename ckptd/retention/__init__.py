"""Decides which checkpoints to keep, and why. It uses neither the disk nor the clock."""
