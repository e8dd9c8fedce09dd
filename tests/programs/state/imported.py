"""Prints the modules that a State has brought in by the end of its loop."""

import sys

import dlaunch

state = dlaunch.State({"count": 0})
for _ in zip(state.steps(2), state.batches(4, 2), strict=False):
    state["count"] += 1
print(*sys.modules)
