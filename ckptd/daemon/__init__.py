"""Runs ckptd as a service: one thread for each volume decides, and worker processes read."""
