"""The agent: one node's part of a job. Start with agent.py, which decides; runtime.py does the I/O."""
