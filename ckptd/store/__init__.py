"""A run's state folder, and the only code that moves or deletes a trainer's files."""
