"""ckptd looks after ML training checkpoints."""

__version__ = "0.1.0"
