"""Reads and writes a mirror: its records, uploads, downloads and deletions."""
