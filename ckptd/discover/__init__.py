"""Finds the saves in a folder. `scan.py` lists the steps in their order."""
