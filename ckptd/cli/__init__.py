"""Flags and rendering: one module for each command, which defines it as `command`."""
