"""Kill a rank of an ordinary DDP job at a fixed period, and count the steps that are kept.

Beside it run torchrun with torch.save, and torchft if TEST_PYTHON_TORCHFT names a Python that has it.
Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from measure import JOBS, free_port, machine, positive
from recovery import time_job
from results import Row, headline, report
from training import ENDLESS, Training, dlaunch, torchrun, with_checkpoint, with_state

TARGET = 0.85
PEERS = ("torchrun", "torchft")
# The simulation tries each, so that no interval wins by fitting one recovery time exactly.
RECOVERY_SPREAD = [0.9 + 0.01 * n for n in range(21)]


class Result(NamedTuple):
    steps_a_second: float
    kills: int
    pace: float  # steps a second between the kills


def run(ranks: int, commands: list[list[str]], seconds: float, period: float | None) -> Result:
    """The time runs from the first step. Ranks are killed in turn, the first after half a period."""
    with Training(ranks, *commands) as job:
        first, kills = job.first_on_all(), 0
        end = first.time + seconds
        while period and (due := first.time + (kills + 0.5) * period) < end and time.monotonic() < end:
            time.sleep(max(0, due - time.monotonic()))
            is_new = job.kill(kills % ranks)
            # A job that needs more than a period to recover is let off until it has.
            back = job.first(
                lambda step, rank=kills % ranks, is_new=is_new: step.rank == rank and is_new(step)
            )
            job.first_on_all(lambda step, back=back: step.time >= back.time)
            kills += 1
        time.sleep(max(0, end - time.monotonic()))
        # If the job is recovering at the end, only its next step tells how many were kept.
        kept = job.first(lambda step: step.time > end).count - 1 - first.count
    own = [step for step in job.steps if step.rank == 0]
    times = [after.time - before.time for before, after in itertools.pairwise(own) if before.pid == after.pid]
    return Result(max(0, kept) / seconds, kills, 1 / statistics.mean(times))


def best_interval(step: float, saving: float, recovery: float, period: float) -> int:
    """The steps between checkpoints that keep the most. Young's formula would need rare, random faults."""

    def kept(every: int) -> float:
        # A recovery ends with a finished step. What follows the last whole checkpoint is lost.
        spans = [max(0, period - recovery * factor) + step for factor in RECOVERY_SPREAD]
        return sum(span // (every * step + saving) * every for span in spans)

    return max(range(1, int(period / step) + 2), key=kept)


def torchft_commands(ranks: int, python: str) -> list[list[str]]:
    """Each rank is a replica under its own torchrun. The lighthouse finds a death in 1 s, not its usual 5."""
    address = f"127.0.0.1:{free_port()}"
    lighthouse = [str(Path(python).with_name("torchft_lighthouse")), "--bind", address]
    lighthouse += ["--min_replicas", str(ranks - 1), "--heartbeat_timeout_ms", "1000"]
    launcher = ["env", f"TORCHFT_LIGHTHOUSE=http://{address}", "OMP_NUM_THREADS=1", *torchrun(1, python)]
    launcher.remove("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1")  # torchft uses torchrun's store
    script = str(JOBS / "ddp_torchft.py")
    return [lighthouse, *([*launcher, script, str(replica), str(ranks)] for replica in range(ranks))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=4)
    parser.add_argument("--seconds", type=positive, default=180)
    parser.add_argument("--period", type=positive, default=15, help="seconds between kills")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    options = parser.parse_args()

    ranks, seconds, period = options.ranks, options.seconds, options.period
    calm_seconds = max(2, seconds // 6)
    with tempfile.TemporaryDirectory() as cache:
        plain = [[*dlaunch(ranks, cache), *with_checkpoint(ENDLESS, ENDLESS)]]
        calm = [run(ranks, plain, calm_seconds, None)]
        ours = run(ranks, [[*dlaunch(ranks, cache), *with_state(ENDLESS)]], seconds, period)
        calm.append(run(ranks, plain, calm_seconds, None))
    rate, peers, note = statistics.mean(result.steps_a_second for result in calm), {}, ""
    if "torchrun" in options.peers:
        _, recovery, saving = time_job(ranks, torchrun(ranks))
        every = best_interval(1 / rate, saving, recovery, period)
        note = f"torchrun recovers in {recovery:.1f} s and saves in {saving:.2f} s, "
        note += f"so it does best with a checkpoint every {every} steps.\n"
        peers["torchrun"] = run(
            ranks, [[*torchrun(ranks), *with_checkpoint(ENDLESS, every)]], seconds, period
        )
    if "torchft" in options.peers and (python := os.environ.get("TEST_PYTHON_TORCHFT")):
        peers["torchft"] = run(ranks, torchft_commands(ranks, python), seconds, period)

    def describe(result: Result) -> str:
        return f"{result.steps_a_second / rate:.1%}, {result.kills} kills"

    target, of_calm, of_pace = (
        f"at least {TARGET:.0%}",
        ours.steps_a_second / rate,
        ours.steps_a_second / ours.pace,
    )
    rows = [
        Row("Steps kept with `State`", describe(ours), "", "", target, of_calm >= TARGET),
        Row("The same, of its own pace", f"{of_pace:.1%}", "", "", target, of_pace >= TARGET),
    ]
    for name, peer in peers.items():
        ratio = peer.steps_a_second and ours.steps_a_second / peer.steps_a_second
        if ratio:
            headline(f"Train with a rank killed every {period} s", name, ratio)
        words = f"{ratio:.2f}x as many" if ratio else ""
        rows.append(Row(f"Beside {name}", describe(ours), f"{name}: {describe(peer)}", words, "", True))
    rates = " and ".join(f"{result.steps_a_second:.2f}" for result in calm)
    print(f"{machine('torch')}.")
    print(f"{ranks} ranks, one killed every {period} s for {seconds} s.", end=" ")
    print(f"Undisturbed, {calm_seconds} s before and after: {rates} steps a second.")
    print(note)
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
