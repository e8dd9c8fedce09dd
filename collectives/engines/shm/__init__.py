"""Collectives over shared memory, for a group whose ranks are on one host."""
