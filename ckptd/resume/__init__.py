"""Finds the saves that a path and a query mean, and chooses one that is verified and held."""
