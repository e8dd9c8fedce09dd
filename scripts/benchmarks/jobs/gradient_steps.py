"""Average many small gradients, fused and not: gradient_steps.py GRADIENTS REPEATS LIBRARY...

Rank 0 prints, for each library and mode, the seconds of a step in each round, on the slowest rank.
"""

import importlib
import json
import sys
import time

import numpy as np

import dlaunch

SHAPES = [(16, 16), (16,), (4, 4, 3, 3), (64,)]
MODES = ["fuse_all_reduce", "all_reduce"]
ROUND_SECONDS = 0.1

count, repeats, libraries = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
comm = dlaunch.init()


def new_gradients(library):
    full = importlib.import_module(library).full
    dtype = importlib.import_module(library).float32
    return [full(SHAPES[index % len(SHAPES)], comm.rank, dtype=dtype) for index in range(count)]


def seconds_per_step(sync, library, steps):
    gradients = new_gradients(library)
    comm.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        sync(gradients)
    seconds = (time.perf_counter() - start) / steps
    if not all(np.allclose(gradient.tolist(), (comm.size - 1) / 2) for gradient in gradients):
        sys.exit(f"{sync} gave a wrong average")
    return float(comm.all_reduce(np.array(seconds), "max"))


for library in libraries:
    syncs = {mode: dlaunch.GradientSync(comm, new_gradients(library), mode) for mode in MODES}
    steps = {}
    for mode in MODES:
        warm = min(seconds_per_step(syncs[mode], library, 1) for _ in range(2))
        steps[mode] = max(1, round(ROUND_SECONDS / warm))
    rounds = {mode: [] for mode in MODES}
    for turn in range(repeats):
        for mode in MODES[:: -1 if turn % 2 else 1]:
            rounds[mode].append(seconds_per_step(syncs[mode], library, steps[mode]))
    if comm.rank == 0:
        print("rounds", json.dumps([library, rounds]), flush=True)
