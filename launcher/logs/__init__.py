"""A copy of each node's output for `dlaunch logs`: the newest in memory, and a detached job's on disk."""
