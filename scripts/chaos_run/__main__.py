"""Train with a State on 3 pretend hosts through seeded faults. Check the verdicts, values and what is left.

The seed fixes the faults and their phases; the timing, and with it some targets, are the machine's.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import faults
import phases
from victim import Victim

from dlaunch.launcher.rendezvous.state import QUICK_FAILURE

# The store, --nnodes and `every`. Their lengths make each combination come up.
STORES, NNODES, EVERY = ("redis", "served", "embedded"), ("3", "2:3"), ("1", "1", "auto", "auto")
# After this many early failures in a row an attempt is left to age, or the back-off would grow to 30 s.
QUICK_IN_A_ROW = 3


def shuffled(items, seeded):
    """Without end. Each comes once before any comes again."""
    while True:
        yield from seeded.sample(items, len(items))


def schedule(seeded):
    """Faults and their phases, without end."""
    places = shuffled(phases.WITH_RANKS, seeded)
    while True:
        order = seeded.sample(faults.ALL, len(faults.ALL))
        # Any host may be blamed for a cut link, and an elastic job leaves out one blamed twice running.
        order.remove(faults.cut_link)
        order.insert(order.index(seeded.choice(faults.LOSE_A_NODE)) + 1, faults.cut_link)
        for fault in order:
            yield fault, next(places)
            if fault in faults.LOSE_A_NODE and seeded.random() < 0.5:  # the job now waits for a node
                yield seeded.choice(faults.NEED_NO_RANKS), phases.rendezvous


def attack(job, planned, seeded):
    """Yields each fault that the job has come through: its kind, its phase and a note."""
    ranks, began, quick = [], 0.0, 0
    for fault, phase in planned:
        loses_node = fault in faults.LOSE_A_NODE
        if phase is phases.rendezvous and not job.agents:  # a new job has no lost node to wait for
            phase = phases.starting
        if phase is not phases.rendezvous:
            job.mend()
            if (current := job.await_ranks()) != ranks:
                ranks, began = current, time.monotonic()
            if quick >= QUICK_IN_A_ROW:
                job.bide(began + QUICK_FAILURE + 0.1 - time.monotonic())
                quick = 0
            if loses_node and job.lacks_copies():
                job.await_training(ranks)
        elif loses_node:
            job.start_replacement()
            job.bide(seeded.uniform(0, 0.4))
        strike = fault(job, [] if phase is phases.rendezvous else ranks, seeded)
        with phase(job, ranks, seeded) as confirm:
            target, fired, where = next(strike), time.monotonic(), confirm()
            if ends_attempt := phase is not phases.rendezvous and fault is not faults.drop_connections:
                job.demote(ranks)
        next(strike, None)
        if ends_attempt:
            stalled = fault in (faults.freeze_rank, faults.cut_link)
            quick = 0 if (time.monotonic() if stalled else fired) - began > QUICK_FAILURE else quick + 1
        yield fault.__name__, where, f"{target}, {time.monotonic() - fired:.1f}s"


class Campaign:
    """Attacks jobs, any number at once, and counts. After a failure the others end at their next fault."""

    def __init__(self, options):
        self._options, self._lock = options, threading.Lock()
        self.kinds, self.phases, self.failures = Counter(), Counter(), []
        self.over = threading.Event()

    def attack_job(self, number, planned):
        if self.over.is_set():
            return
        shape = store, nnodes, every = [each[number % len(each)] for each in (STORES, NNODES, EVERY)]
        folder = Path(tempfile.mkdtemp(prefix="dlaunch-chaos-"))
        self._say(number, f"--nnodes {nnodes}, store: {store}, every: {every}")
        try:
            with Victim(folder, *shape, self._options.node_timeout) as job:
                job.set_up()
                for kind, phase, text in attack(
                    job, planned, random.Random(f"{self._options.seed} {number}")
                ):
                    with self._lock:
                        self.kinds[kind] += 1
                        self.phases[phase] += 1
                    self._say(number, f"{kind} in {phase}: {text}")
                    if self.over.is_set():
                        break
                else:
                    self._say(number, f"after {job.finish()} steps the values are right, and nothing is left")
        except Exception as error:
            self.over.set()
            if not isinstance(error, AssertionError):
                raise
            self.failures.append(f"FAILED in job {number}: {error}\nThe agents' output is in {folder}")
        else:
            shutil.rmtree(folder)

    def _say(self, number, text):
        with self._lock:
            print(f"{self.kinds.total():5}  job {number}: {text}", flush=True)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=positive, default=200)
    parser.add_argument("--faults-per-job", type=positive, default=20, help="then the store changes")
    parser.add_argument("--jobs", type=positive, default=1, help="how many to attack at once")
    parser.add_argument(
        "--node-timeout", type=positive, default=2, help="seconds; raise it on a busy machine"
    )
    options = parser.parse_args()

    campaign, began, size = Campaign(options), time.monotonic(), options.faults_per_job
    planned = list(itertools.islice(schedule(random.Random(options.seed)), options.faults))
    plans = [planned[first : first + size] for first in range(0, options.faults, size)]
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            list(pool.map(campaign.attack_job, itertools.count(), plans))
        finally:
            campaign.over.set()
    if campaign.failures:
        sys.exit("\n".join(campaign.failures))
    print(f"passed: seed {options.seed}, {campaign.kinds.total()} faults in {time.monotonic() - began:.0f}s")
    for counts in (campaign.kinds, campaign.phases):
        print("  " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
