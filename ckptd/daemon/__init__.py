"""The service: one thread for each volume decides, and worker processes read."""
