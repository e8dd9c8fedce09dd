"""Training steps: what the ranks measure of them, and the job's totals. No I/O."""
