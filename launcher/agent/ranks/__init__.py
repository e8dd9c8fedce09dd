"""One rank's process, and what can be read of its steps, its calls and its stack."""
