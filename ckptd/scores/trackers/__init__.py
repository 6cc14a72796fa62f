"""Finds the runs of experiment trackers that belong to a folder of saves."""
