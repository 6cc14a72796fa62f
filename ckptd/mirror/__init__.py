"""Reads and writes a mirror: a bucket or a folder that holds copies of verified checkpoints."""
