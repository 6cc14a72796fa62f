"""Structure, checksums and the non-finite scan, in one pass over a checkpoint's bytes."""
