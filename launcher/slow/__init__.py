"""Which rank holds a job back, and why. No I/O."""
