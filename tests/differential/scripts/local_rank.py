"""Shows its arguments, and the variables that a line names in SHOW."""

import json
import os
import sys

import numpy  # noqa: F401 (so that the ranks are forked)

shown = {name: os.environ.get(name) for name in os.environ["SHOW"].split()}
sys.stdout.write(f"result: {json.dumps({**shown, 'arguments': sys.argv[1:]})}\n")
