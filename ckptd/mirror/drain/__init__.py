"""Keeps ckptd from exiting with 0 before the mirrors hold what they should."""
