"""Bytes to a table of tensors and byte ranges. Knows nothing of runs, and executes no pickle."""
