"""Folder listings to checkpoints: names first (`scan`), then contents (`describe`)."""
