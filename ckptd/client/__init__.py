"""What one-shot commands and programs ask of a run. All of it works with no daemon running."""
