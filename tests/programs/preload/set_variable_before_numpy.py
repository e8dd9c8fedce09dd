import os
import sys

print("numpy" in sys.modules)
os.environ["OMP_NUM_THREADS"] = "3"
import numpy  # noqa: E402, F401
