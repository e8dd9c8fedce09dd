"""Collectives over shared memory: within one host, and as the lower level of those between hosts."""
