import importlib.util
import os
import sys

assert importlib.util.find_spec("dlaunch") is None
if os.environ["RANK"] == "1":
    raise KeyError(sys.prefix)
