"""train.py EVERY [STEPS]: least squares with a `State`, and no checkpoint.

Gradients are summed as integers, so the replicated values after a given step are the same to the last bit on
any number of ranks. Without STEPS it runs until the file `finish` appears, and other files steer it:

    go-PID                                lets that rank make its State
    hold-restore-PID, hold-commit-PID     keep it in the middle of that, for as long as they exist
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

import dlaunch
from dlaunch.state.parts import PartWriter

FEATURES, SAMPLES, BATCH, SCALE = 64, 500, 24, 2**30
REPLICATED_BYTES, OWN_BYTES = 1 << 20, 1 << 18
# Leaves the processor to the launchers.
STEP_PAUSE = 0.08


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def hold(phase):
    if (file := Path(f"hold-{phase}-{os.getpid()}")).exists():
        print(f"held in {phase}", os.getpid())
        wait_until(lambda: not file.exists())


class Seen:
    """A rank's own record of its samples. Each step changes all of it, so that a torn copy shows."""

    def __init__(self):
        self.steps, self.digest = 0, np.zeros(OWN_BYTES // 8, np.uint64)

    def add(self, samples, noise):
        self.steps += 1
        self.digest = self.digest * np.uint64(31) + np.uint64(sum(samples))
        self.digest += noise.integers(2**63, size=len(self.digest), dtype=np.uint64)

    def state_dict(self):
        return {"steps": self.steps, "digest": self.digest}

    def load_state_dict(self, state):
        hold("restore")
        self.steps, self.digest = state["steps"], np.array(state["digest"])


def watch_commits(state):
    """Returns a list that gains each commit's step. No public hook runs while a commit is half written."""
    commits, write = [], PartWriter.write

    def write_and_hold(part, buffer):
        write(part, buffer)
        if state.step not in commits[-1:]:  # the first of its two parts
            commits.append(state.step)
            hold("commit")

    PartWriter.write = write_and_hold
    return commits


def note_stable(rank, step):
    (draft := Path(f"draft-{os.getpid()}")).write_text(str(step))
    draft.replace(f"stable-{rank}")


def check_resumed(state):
    """A run that began again from step 0 would end with the right values too."""
    stable = max((int(file.read_text()) for file in Path().glob("stable-*")), default=0)
    assert state.step >= stable, f"resumed after step {state.step}, though step {stable} was stable"
    assert state["seen"].steps == state.step, f"own values of step {state['seen'].steps}, not {state.step}"


def gradient(weights, points, targets):
    total = np.zeros(FEATURES, np.int64)
    for point, target in zip(points, targets, strict=True):
        total += np.rint(((point * weights).sum() - target) * point * SCALE).astype(np.int64)
    return total


def digest_of(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def main():
    every = "auto" if sys.argv[1] == "auto" else int(sys.argv[1])
    count = int(sys.argv[2]) if sys.argv[2:] else None
    names = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
    print("started", os.getpid(), *(os.environ[name] for name in names))
    comm, data = dlaunch.init(), np.random.default_rng(0)
    points, targets = data.normal(size=(SAMPLES, FEATURES)), data.normal(size=SAMPLES)
    weights, sums = np.zeros(FEATURES), np.zeros((REPLICATED_BYTES // 8 // FEATURES, FEATURES))
    seen, noise = Seen(), np.random.default_rng(comm.rank)
    # An attempt that lacks a node is not struck, so nobody steers it.
    wait_until(
        lambda: count or comm.size < int(os.environ["FULL_SIZE"]) or Path(f"go-{os.getpid()}").exists()
    )
    values = {"weights": weights, "seen": seen, "sums": sums, "noise": noise}
    state = dlaunch.State(values, replicated=["weights", "sums"], every=every)
    check_resumed(state)
    print("resumed", os.getpid(), state.step)
    commits, noted = watch_commits(state), 1
    for _, samples in zip(state.steps(count or sys.maxsize), state.batches(SAMPLES, BATCH), strict=False):
        if len(commits) > noted:  # a commit begins only once the one before is stable
            note_stable(comm.rank, commits[-2])
            if noted == 1:
                print("training", os.getpid())
            noted = len(commits)
        # So small a rate forgets nothing: one step lost or repeated shows in the final weights.
        weights -= 1e-5 * comm.all_reduce(gradient(weights, points[samples], targets[samples])) / SCALE
        sums += weights
        seen.add(samples, noise)
        # Every pair of ranks talks, so that every link matters.
        if np.any(comm.all_to_all([np.array([int(os.path.exists("finish"))])] * comm.size)):
            break
        if count is None:
            time.sleep(STEP_PAUSE)
    print("final", comm.rank, seen.steps, digest_of(weights, sums), digest_of(seen.digest))


if __name__ == "__main__":
    main()
