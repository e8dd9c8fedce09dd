"""Runs the script that EXAMPLE names. The job's first PAUSES runs each wait for TERM after 20 steps."""

import os
import runpy
import signal

import torch  # noqa: F401 (to be preloaded, as it is for the example)

import dlaunch

run, steps = int(os.environ.get("SLURM_RESTART_COUNT", 0)), dlaunch.State.steps


def pausing(state, count):
    for step in steps(state, count):
        if step == 20 * (run + 1) and run < int(os.environ.get("PAUSES", 0)):
            print(f"paused after {step};")
            while True:
                signal.pause()
        yield step


dlaunch.State.steps = pausing
# Kept, as a script's globals are: freeing DDP just after a backward can deadlock gloo, under any launcher.
kept = runpy.run_path(os.environ["EXAMPLE"], run_name="__main__")
