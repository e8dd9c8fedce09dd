"""The agent's side of the guardian and the fork server, which start and end its processes."""
