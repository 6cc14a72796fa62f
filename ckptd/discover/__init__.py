"""Finds the saves in a folder. `scan.py` lists it, and `saves.py` has the steps in their order."""
