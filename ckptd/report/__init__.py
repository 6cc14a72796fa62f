"""`ckptd report`: who uses the space, what could be freed, and what needs a person."""
