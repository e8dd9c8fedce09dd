"""Times steps of each kind, in which rank 1 works longer: split.py torch|paddle. It runs without the runner.

It prints each kind's median step, and with torch what the script can observe before and after the timing.
"""

import json
import os
import statistics
import sys
import time

from dlaunch.launcher.child.timing.step_timer import StepTimer
from dlaunch.launcher.steps.work import StepWork

RANK, EXTRA = int(os.environ["RANK"]), 0.04


def lag():
    time.sleep(EXTRA * RANK)


def median_step(train):
    """In microseconds."""
    train()
    timer._duty = 1.0
    for _ in range(5):
        timer.step_finished(next(steps), time.monotonic())
        train()
    timer.step_finished(next(steps), time.monotonic())
    rows = timer.take_figures()["work"][-5:]
    return dict(zip(StepWork._fields, map(statistics.median, zip(*rows, strict=True)), strict=True))


if sys.argv[1] == "torch":
    from torch_kinds import kinds, observe
else:
    from paddle_kinds import kinds, observe

timer, steps, before = StepTimer(), iter(range(1, 1000)), observe()
timer.step_finished(next(steps), time.monotonic())
timer.take_figures()
splits = {name: median_step(train) for name, train in kinds(lag)}
timer._duty = 1.0
timer.step_finished(next(steps), time.monotonic())
print(json.dumps({"rank": RANK, "splits": splits, "before": before, "after": observe()}), flush=True)
os._exit(0)
