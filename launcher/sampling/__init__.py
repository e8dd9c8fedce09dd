"""Reads the Python stacks of other processes, and counts them."""
