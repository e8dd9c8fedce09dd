"""Measure what the stall watch, at its defaults, costs ranks that do nothing but all-reduce.

Two runs of such a job differ by far more than 1%, so the target is judged by CPU clocks within one run:
the time of the watch's threads in the ranks, plus all of the agent's, against the time of the ranks' own
work. The time of a call beside the same script under --no-python, which puts nothing inside a rank, is
shown as a cross-check.

Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

from measure import JOBS, Sample, interleave, machine, positive, program, records_of, table

JOB = JOBS / "all_reduce_loop.py"
LIBRARIES = {"torch": "torch, gloo", "dlaunch": "dlaunch"}
TARGET = 0.01

Spent = list[dict[str, float]]  # by rank


def seconds_per_call(command: list[str], ranks: int, runs: list[Spent]) -> float:
    spent = records_of(command, "spent", ranks)
    runs.append(spent)
    return float(spent[0]["wall"] / spent[0]["calls"])


def shares(spent: Spent) -> tuple[float, float]:
    """The watch's threads and the agent, each against the ranks' own CPU time."""
    watchers = sum(rank["watcher"] for rank in spent)
    if not all(rank["watcher"] for rank in spent):
        sys.exit("the watch never looked at a rank, so nothing was measured; raise --seconds")
    work = sum(rank["rank"] for rank in spent) - watchers
    return watchers / work, max(rank["agent"] for rank in spent) / work


def microseconds(sample: Sample) -> str:
    return f"{sample.median * 1e6:,.2f} µs ({sample.least * 1e6:,.2f} to {sample.most * 1e6:,.2f})"


def measure(library: str, options: argparse.Namespace) -> tuple[list[str], bool]:
    launcher = [program("dlaunch"), "--nproc", str(options.ranks)]
    job = [str(JOB), library, str(options.seconds), str(os.getpid())]
    runs: list[Spent] = []
    contenders = {
        "watched": partial(seconds_per_call, [*launcher, *job], options.ranks, runs),
        "bare": partial(
            seconds_per_call, [*launcher, "--no-python", sys.executable, *job], options.ranks, []
        ),
    }
    times = interleave(contenders, options.repeats)
    inside, agent = max(map(shares, runs), key=sum)
    met = inside + agent < TARGET
    calls = [microseconds(times[name]) for name in contenders]
    costs = [f"{share:.3%}" for share in (inside, agent, inside + agent)]
    return [LIBRARIES[library], *calls, *costs, f"under {TARGET:.0%}", "yes" if met else "NO"], met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=10, help="the length of each run's loop")
    options = parser.parse_args()

    results = []
    for library in options.only:
        print(f"measuring {library}", file=sys.stderr)
        results.append(measure(library, options))
    print(f"{machine('torch', 'mpi4py', 'mpich')}.")
    print(
        f"{options.ranks} ranks; the median and range of {options.repeats} interleaved runs of "
        f"{options.seconds} s. CPU time is a share of the ranks' own, in the worst run.\n"
    )
    header = [
        "All-reduce",
        "Watched",
        "`--no-python`",
        "CPU in ranks",
        "CPU in agent",
        "Together",
        "Target",
        "Met",
    ]
    print(table(header, [row for row, _ in results]))
    return 0 if all(met for _, met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
