"""Slurm and Kubernetes: what their variables add to a launch request."""
