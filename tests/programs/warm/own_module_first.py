"""Nothing can be preloaded for it by reading it."""

import os

import set_up  # noqa: F401

# isort: split
import accelerate

print(os.getpid() != accelerate.PID)
