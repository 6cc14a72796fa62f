"""Saving and loading for a hand-written training loop."""
