"""Telling the agent where a rank is, and for whom it waits."""
