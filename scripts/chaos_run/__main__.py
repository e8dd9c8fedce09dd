"""Train on 3 pretend hosts through seeded faults, and check the verdicts, the weights and what is left.

The seed fixes the faults, their phases and their targets; the timing is the machine's.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import faults
from victim import Victim

from dlaunch.launcher.rendezvous.state import QUICK_FAILURE

SHAPES = [("redis", "3"), ("served", "2:3"), ("embedded", "3"), ("redis", "2:3"), ("served", "3")]
SHAPES += [("embedded", "2:3")]
# After this many early failures in a row an attempt is left to age, or the back-off would grow to 30 s.
QUICK_IN_A_ROW = 3


def schedule(seeded):
    """Faults and their phases, without end. Each kind comes once before any comes again."""
    while True:
        for fault in seeded.sample(faults.ALL, len(faults.ALL)):
            yield fault, seeded.choice(["starting", "training"])
            if fault in faults.LOSE_A_NODE and seeded.random() < 0.6:  # the job now waits for a node
                yield seeded.choice(faults.NEED_NO_RANKS), "rendezvous"


def attack(job, planned, seeded):
    """Yields a line for each fault that the job has come through."""
    ranks, began, quick = [], 0.0, 0
    for fault, phase in planned:
        if phase == "rendezvous" and not job.agents:  # a new job has no lost node to wait for
            phase = "starting"
        if phase != "rendezvous":
            job.mend()
            if (current := job.await_ranks()) != ranks:
                ranks, began = current, time.monotonic()
            elif phase == "starting":  # the last fault cost no restart
                phase = "training"
            if quick >= QUICK_IN_A_ROW:
                job.bide(began + QUICK_FAILURE + 0.1 - time.monotonic())
                phase, quick = "training", 0
        if phase == "training":
            job.await_training(ranks)
        job.bide(seeded.uniform(0, 0.2))
        fired = time.monotonic()
        target = fault(job, [] if phase == "rendezvous" else ranks, seeded)
        if phase != "rendezvous" and fault is not faults.drop_connections:
            stalled = fault in (faults.freeze_rank, faults.cut_link)
            quick = 0 if (time.monotonic() if stalled else fired) - began > QUICK_FAILURE else quick + 1
        yield fault.__name__, phase, f"{target}, {time.monotonic() - fired:.1f}s"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=positive, default=200)
    parser.add_argument("--faults-per-job", type=positive, default=20, help="then the store changes")
    parser.add_argument(
        "--node-timeout", type=positive, default=2, help="seconds; raise it on a busy machine"
    )
    options = parser.parse_args()

    seeded, began = random.Random(options.seed), time.monotonic()
    planned = list(itertools.islice(schedule(seeded), options.faults))
    kinds, phases = Counter(), Counter()
    for first, (store, nnodes) in zip(
        range(0, options.faults, options.faults_per_job), itertools.cycle(SHAPES)
    ):
        folder = Path(tempfile.mkdtemp(prefix="dlaunch-chaos-"))
        print(f"a job with --nnodes {nnodes}, store: {store}", flush=True)
        try:
            with Victim(folder, store, nnodes, options.node_timeout) as job:
                job.set_up()
                for kind, phase, text in attack(job, planned[first : first + options.faults_per_job], seeded):
                    kinds[kind] += 1
                    phases[phase] += 1
                    print(f"{kinds.total():5}  {kind} in {phase}: {text}", flush=True)
                print(f"  after {job.finish()} steps the weights are right, and nothing is left", flush=True)
        except AssertionError as error:
            sys.exit(f"FAILED after {kinds.total()} faults: {error}\nThe agents' output is in {folder}")
        shutil.rmtree(folder)
    print(f"passed: seed {options.seed}, {kinds.total()} faults in {time.monotonic() - began:.0f}s")
    for counts in (kinds, phases):
        print("  " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
