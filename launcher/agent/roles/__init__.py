"""What a node does for a job of several roles, beyond running a world for each."""
