"""Keeps what the daemon and a state folder know of a mirror up to date."""
