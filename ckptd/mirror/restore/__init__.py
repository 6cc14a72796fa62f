"""Answers a query from the disk and the mirror together, and restores what the disk lacks."""
