"""As accelerate.py: it reads its rank, and leaves a file open and a variable set."""

import os

import numpy  # noqa: F401

os.set_inheritable(os.open(__file__, os.O_RDONLY), True)
os.environ["LEFT_BEHIND"] = RANK = os.environ.get("RANK", "none")
