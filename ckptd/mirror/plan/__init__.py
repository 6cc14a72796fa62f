"""Compares a run with its mirror, and decides what to upload and what to give up. It does no I/O."""
