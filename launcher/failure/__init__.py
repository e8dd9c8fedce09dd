"""Finding out why a job failed or hangs."""
