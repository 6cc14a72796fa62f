"""Scripts that write small real runs. Each has six saves, of which the third is the best."""
