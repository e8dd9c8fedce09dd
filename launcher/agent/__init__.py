"""The agent: what one node does for the job."""
