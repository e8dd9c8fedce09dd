"""A job of several roles: its file, and what each role becomes on this node."""
