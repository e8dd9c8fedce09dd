"""NumPy with dlaunch.init(): replicated, own and sharded arrays. Arguments: the steps, and `every`."""

import sys

import numpy as np
from outcome import RANK, digest, maybe_die, report

import dlaunch


def whole():
    return digest([weights, table.full(), state["columns"].full()])


comm = dlaunch.init()
line = dlaunch.Mesh(range(comm.size))
weights, noise, seen = np.zeros(5), np.random.default_rng(RANK), []
table = dlaunch.distribute(np.arange(35.0).reshape(7, 5), line, [dlaunch.Shard(0)])

every = sys.argv[2] if sys.argv[2] == "auto" else int(sys.argv[2])
state = dlaunch.State({"weights": weights, "table": table, "noise": noise, "seen": seen}, ["weights"], every)
first, restored = state.step, whole() if state.step else None
for step, batch in zip(state.steps(int(sys.argv[1])), state.batches(23, 10, seed=3), strict=False):
    weights += comm.all_reduce(noise.normal(size=5) * sum(batch))
    table.local[...] += weights
    state["columns"] = table.reshard([dlaunch.Shard(1)])
    seen.append(batch)
    maybe_die(step)
report(first=first, restored=restored, result=whole(), seen=seen)
