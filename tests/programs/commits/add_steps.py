"""Adds up its step numbers, in a replicated value and in one of its own. It waits in step --hold until
there is a file called "go", and with --slow every step waits a little until then."""

import argparse
import os
import time

import numpy as np

import dlaunch

VERSION = "first"

parser = argparse.ArgumentParser()
parser.add_argument("steps", type=int)
parser.add_argument("--hold", type=int)
parser.add_argument("--slow", action="store_true")
parser.add_argument("--every", type=int, default=1)
parser.add_argument("--kill", type=int, help="rank 1 dies in this step, in the first attempt")
parser.add_argument("--size", type=int, default=100_000)
options = parser.parse_args()

rank, restarts = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
shared, own = np.zeros(options.size), np.zeros(options.size)
state = dlaunch.State({"shared": shared, "own": own}, replicated=["shared"], every=options.every)
print(
    f"{VERSION} code from step {state.step} on {os.uname().nodename}, restart {restarts}, pid {os.getpid()}"
)
for step in state.steps(options.steps):
    shared += step
    own += step * (rank + 1)
    if step == options.kill and rank == 1 and restarts == "0":
        os.kill(os.getpid(), 9)
    if step == options.hold:
        print("holding")
    while (step == options.hold or options.slow) and not os.path.exists("go"):
        time.sleep(0.01)
        if step != options.hold:
            break
    if options.slow:
        print(f"finished step {step};")
if options.kill is not None and restarts == "0":
    time.sleep(600)  # with rank 1 gone no commit holds the others back, and they could outrun their TERM
print(f"sums {set(shared.tolist())} {set((own / (rank + 1)).tolist())}")
