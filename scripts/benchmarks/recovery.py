"""Time an ordinary DDP job beside torchrun: to its first step, and from a rank's SIGKILL to the next step.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from typing import NamedTuple

from measure import Sample, in_turns, machine, positive
from results import faster, headline, report
from training import ENDLESS, Training, dlaunch, torchrun, with_checkpoint, with_state

STEPS, CHECKPOINT_EVERY, KILL_AFTER = 8, 3, 5


class Times(NamedTuple):
    start: float
    recovery: float
    saving: float


def time_job(ranks: int, launcher: list[str], keeps_state: bool = False, steps: int = STEPS) -> Times:
    script = with_state(steps) if keeps_state else with_checkpoint(steps, CHECKPOINT_EVERY)
    with Training(ranks, [*launcher, *script]) as job:
        start = job.first_on_all().time - job.began
        job.first_on_all(lambda step: step.count == KILL_AFTER)
        killed = time.monotonic()
        resumed = job.first_on_all(job.kill(min(1, ranks - 1)))
        if steps != ENDLESS:
            job.finish()
    if resumed.count == 1:
        sys.exit(f"{script[0]} began again from step 0")
    saving = statistics.median({step.saving for step in job.steps if step.saving} or [0])
    return Times(start, resumed.time - killed, saving)


def time_first_launch(ranks: int) -> Times:
    with tempfile.TemporaryDirectory() as cache:
        return time_job(ranks, dlaunch(ranks, cache))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=4)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()

    ranks = options.ranks
    with tempfile.TemporaryDirectory() as cache:  # which the round that only warms up fills
        contenders = {
            "first": partial(time_first_launch, ranks),
            "later": partial(time_job, ranks, dlaunch(ranks, cache)),
            "state": partial(time_job, ranks, dlaunch(ranks, cache), keeps_state=True),
            "peer": partial(time_job, ranks, torchrun(ranks)),
        }
        results = in_turns(contenders, options.repeats)
    start = {name: Sample.of([times.start for times in got]) for name, got in results.items()}
    recovery = {name: Sample.of([times.recovery for times in got]) for name, got in results.items()}
    for case, times, name in [
        ("Start a DDP job", start, "later"),
        ("Recover it from a killed rank", recovery, "later"),
        ("Recover it with `State`", recovery, "state"),
    ]:
        headline(f"{case}, {ranks} ranks", "torchrun", times["peer"].median / times[name].median)
    rows = [
        faster(case, times[name], "torchrun", times["peer"], target)
        for case, times, name, target in [
            ("Start, first launch", start, "first", 1),
            ("Start, later launch", start, "later", 1),
            ("Recover, first launch", recovery, "first", 1),
            ("Recover, later launch", recovery, "later", 7),
            ("Recover with `State`, later launch", recovery, "state", 8),
        ]
    ]
    print(f"{machine('torch')}.")
    print(f"{ranks} ranks; the median and range of {options.repeats} interleaved runs.\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
