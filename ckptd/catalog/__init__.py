"""Scans folders and joins them with their state, to give snapshots. It opens no checkpoint."""
