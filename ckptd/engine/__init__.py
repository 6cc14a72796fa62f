"""Measures what the planner needs, and carries out what it decides."""
