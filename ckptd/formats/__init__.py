"""Parses checkpoint files into tensors and their byte ranges, without executing any pickle."""
