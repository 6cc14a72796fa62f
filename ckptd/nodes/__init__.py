"""Checks and sends, together with the other nodes of a job, the saves of which each node has a share."""
