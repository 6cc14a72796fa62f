"""Keeps copies of verified checkpoints in a bucket or a folder, and brings them back."""
