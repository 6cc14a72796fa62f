"""`ckptd exec`: starts a trainer from its resume point, watches it, and starts it again."""
