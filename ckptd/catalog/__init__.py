"""Builds a snapshot of each run from its listing and its state folder. It opens no checkpoint."""
