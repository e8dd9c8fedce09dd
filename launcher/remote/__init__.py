"""Ways to start a job on many nodes. Each works on the plain dict of option values."""
