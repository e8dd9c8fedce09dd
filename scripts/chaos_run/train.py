"""Checkpointed least squares. Gradients are summed as integers, so the weights after a given step are the
same to the last bit on any number of ranks.

With a number as its argument it takes that many steps. Otherwise it runs until the file `finish` appears.
"""

import hashlib
import os
import sys
import time

import numpy as np

import dlaunch

FEATURES, BATCH, SCALE = 64, 24, 2**30
CHECKPOINT, CHECKPOINT_EVERY = "checkpoint.npz", 3
# Leaves the processor to the launchers.
STEP_PAUSE = 0.03


def gradient(weights, step, rank, size):
    data = np.random.default_rng(step)
    points, targets = data.normal(size=(BATCH, FEATURES)), data.normal(size=BATCH)
    total = np.zeros(FEATURES, np.int64)
    for point, target in zip(points[rank::size], targets[rank::size], strict=True):
        total += np.rint(((point * weights).sum() - target) * point * SCALE).astype(np.int64)
    return total


def load():
    if not os.path.exists(CHECKPOINT):
        return 0, np.zeros(FEATURES)
    with np.load(CHECKPOINT) as saved:
        return int(saved["step"]), saved["weights"]


def save(step, weights):
    draft = f"draft-{os.getpid()}.npz"
    np.savez(draft, step=step, weights=weights)
    os.replace(draft, CHECKPOINT)


def main():
    last_step = int(sys.argv[1]) if sys.argv[1:] else None
    names = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
    print("started", os.getpid(), *(os.environ[name] for name in names))
    comm = dlaunch.init()
    resumed, weights = comm.broadcast_object(load() if comm.rank == 0 else None)
    step, finished = resumed, False
    while not finished:
        step += 1
        # So small a rate forgets nothing: one step lost or repeated shows in the final weights.
        weights = weights - 1e-5 * comm.all_reduce(gradient(weights, step, comm.rank, comm.size)) / SCALE
        # Every pair of ranks talks, so that every link matters.
        vote = np.array([int(step == last_step or os.path.exists("finish"))])
        finished = np.any(comm.all_to_all([vote] * comm.size))
        if comm.rank == 0 and step % CHECKPOINT_EVERY == 0:
            save(step, weights)
        if step == resumed + CHECKPOINT_EVERY:
            print("training", os.getpid())
        if last_step is None:
            time.sleep(STEP_PAUSE)
    print("final", step, hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main()
