"""A State in a function that dlaunch.launch() runs, in one job after another."""

import json

import numpy as np

import dlaunch


def train():
    comm, total = dlaunch.init(), np.zeros(1)
    state = dlaunch.State({"total": total}, replicated=["total"], every=1)
    for _, batch in zip(state.steps(3), state.batches(6, 2), strict=False):
        total += comm.all_reduce(np.array(batch, float))
    return state.step, total.item()


print(json.dumps(dlaunch.launch(train, nproc=2) + dlaunch.launch(train, nproc=2)))
