"""Whether a rank with 20% more work is named with its cause, that even jobs raise no alarm, and the cost.

A run ends as soon as dlaunch names anything. Several run at once, so all are on a busy machine. The pretend
hosts and the CPU quota need root.

Prints Markdown tables, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measure import JOBS, Sample, machine, positive, program, records_of, table, user_environment
from slow_verdict import CAUSES, DEADLINE, Run, watch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.hosts import Cluster
from support.jobs import Job
from support.quotas import control_group, show_control_groups

LAYOUTS = {"8 ranks": (1, 8), "2 hosts": (2, 2)}  # hosts, and the ranks of each
PARTS = [*CAUSES, "even", "cost"]
NAMED, COST = 0.95, 0.01
SETTLED = 15  # seconds into a job, from when dlaunch watches it as it will to the end
AT_ONCE = {"quota": 2, "none": 5}  # jobs; otherwise 4

ports = itertools.count(29400)


def run_once(cluster: Cluster, layout: str, cause: str, number: int) -> Run:
    (hosts, each), port = LAYOUTS[layout], next(ports)
    rank, report = number % (hosts * each), cluster.folder / f"{port}.json"
    options = ["--nproc", each, *(["--nnodes", hosts, "--store", f"tcp://node0:{port}"] if hosts > 1 else [])]
    with contextlib.ExitStack() as stack:
        group = [stack.enter_context(control_group())] if cause == "quota" else []
        jobs = [
            stack.enter_context(
                Job(
                    *options,
                    *(["--node-rank", at] if hosts > 1 else []),
                    *([] if at else ["--report", report]),
                    *(JOBS / "uneven_work.py", cause, rank, *group),
                    wrap=host.wrap,
                )
            )
            for at, host in enumerate(cluster.hosts[:hosts])
        ]
        run = watch(jobs, report, cause, rank)
    note = "" if run.is_right else f"WRONG, for rank {rank}: "
    print(f"{layout}, {cause}: {note}{run.said or 'nothing'} ({run.seconds:.1f} s)", file=sys.stderr)
    return run


def findings(causes: list[str], runs: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder, Cluster(2, folder) as cluster:
        for host in cluster.hosts:
            show_control_groups(host)
        for cause, layout in itertools.product(causes, LAYOUTS):
            with ThreadPoolExecutor(AT_ONCE.get(cause, 4)) as pool:
                done = list(pool.map(partial(run_once, cluster, layout, cause), range(runs)))
            yield [layout, cause, *tally(done, is_even=cause == "none")]


def tally(runs: list[Run], *, is_even: bool) -> list[str]:
    right = [run for run in runs if run.is_right]
    count = f"{len(right)} of {len(runs)}"
    if is_even:
        return [f"no alarm in {count}", "", "", f"all, for {DEADLINE:g} s", "yes" if right == runs else "NO"]
    target = f"{NAMED:.0%}, within {DEADLINE:g} s"
    if not right:
        return [count, "", "", target, "NO"]
    took, excess = Sample.of([run.seconds for run in right]), Sample.of([run.excess for run in right])
    return [
        count,
        f"{took.median:.1f} s ({took.least:.1f} to {took.most:.1f})",
        f"{excess.median:.0%} ({excess.least:.0%} to {excess.most:.0%})",
        target,
        "yes" if len(right) >= NAMED * len(runs) else "NO",
    ]


def cost(ranks: int, seconds: int) -> list[str]:
    """The job's meters cost something too, which a run shows that -E keeps free of all hooks."""
    launcher, job = [program("dlaunch"), "--nproc", str(ranks)], str(JOBS / "step_cost.py")
    bare = records_of(
        [*launcher, "--no-python", sys.executable, "-E", job, "0.5", "3", str(os.getpid())], "spent", ranks
    )
    spent = records_of([*launcher, job, str(SETTLED), str(seconds), str(os.getpid())], "spent", ranks)

    def share(name: str, records: list[dict[str, float]]) -> float:
        return sum(rank[name] for rank in records) / sum(rank["rank"] for rank in records)

    inside = share("calls", spent) - share("calls", bare) + share("watcher", spent)
    agent = share("agent", spent) / ranks  # each rank has read it
    shares = [f"{part:.2%}" for part in (inside, agent, inside + agent)]
    return [str(ranks), *shares, f"under {COST:.0%}", "yes" if inside + agent < COST else "NO"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=positive, default=20, help="of each cause, in each layout")
    parser.add_argument("--seconds", type=positive, default=12, help="of each measurement of the cost")
    options = parser.parse_args()
    causes = ["none" if part == "even" else part for part in options.only if part != "cost"]

    with tempfile.TemporaryDirectory() as home:
        environment = {**user_environment(), "HOME": home}  # for the token and the records
        os.environ.clear()
        os.environ.update(environment)
        costs = [cost(ranks, options.seconds) for ranks in (2, 8)] if "cost" in options.only else []
        found = list(findings(causes, options.runs)) if causes else []
    print(f"{machine('torch')}.")
    for header, rows in (
        (["Job", "Extra work", "Right", "Named after", "Excess reported"], found),
        (["Ranks", "CPU in ranks", "CPU in agent", "Together"], costs),
    ):
        if rows:
            print(f"\n{table([*header, 'Target', 'Met'], rows)}")
    return int(any(row[-1] == "NO" for row in (*found, *costs)))


if __name__ == "__main__":
    sys.exit(main())
