"""Checks a checkpoint's structure and checksums, and scans it for NaN and Inf, in one pass."""
