"""Saves and loads checkpoints for a hand-written training loop. docs/python.md describes these names."""

from ckptd.torch.loading import Loaded, load
from ckptd.torch.saving import save

__all__ = ["Loaded", "load", "save"]
