"""Commands and their rendering. Each imports what it needs when it runs, so that a status probe is quick."""
