"""What to launch: the request as the user made it, and the job that it becomes on one node."""
