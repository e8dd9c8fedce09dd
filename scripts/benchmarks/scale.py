"""Drive one real store and one real coordinator with 12,500 simulated nodes of 8 ranks.

They join, form a group, train with a State, lose a node, and restart: see jobs/large_job.py. CPU time is that
of node 0's process, which has both the store and the coordinator, with its time in the kernel.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import resource
import subprocess
import sys
import time
from typing import NamedTuple

import psutil
from measure import JOBS, machine, positive
from rendezvous import hear, started
from results import Row, report

from dlaunch.launcher.rendezvous import pace
from dlaunch.launcher.rendezvous.messages import RendezvousConfig

RANKS_PER_NODE, PROCESSES, SPARE_FILES = 8, 2, 500
MOST_CPU_SECONDS, MOST_CORES = 10, 0.5


class Moment(NamedTuple):
    seconds: float
    cpu_seconds: float

    @classmethod
    def of(cls, process: subprocess.Popen[str]) -> Moment:
        return cls(time.monotonic(), sum(psutil.Process(process.pid).cpu_times()[:2]))

    def since(self, earlier: Moment) -> Moment:
        return Moment(self.seconds - earlier.seconds, self.cpu_seconds - earlier.cpu_seconds)


def tell(processes: list[subprocess.Popen[str]], command: str) -> None:
    for process in processes:
        print(command, file=process.stdin, flush=True)


def expect(processes: list[subprocess.Popen[str]], milestone: str) -> None:
    for process in processes:
        if (heard := hear(process)) != [milestone]:
            sys.exit(f"expected {milestone}, but the nodes have reached {heard}")


def live_through(nodes: int) -> list[Row]:
    with contextlib.ExitStack() as stack:

        def play(url: str, first: int, end: int) -> subprocess.Popen[str]:
            words = map(str, (JOBS / "large_job.py", url, nodes, first, end))
            return stack.enter_context(started(sys.executable, *words))

        [url] = hear(head := play("", 0, 1))
        edges = [1 + (nodes - 1) * part // PROCESSES for part in range(PROCESSES + 1)]
        others = [play(url, first, end) for first, end in itertools.pairwise(edges)]
        everyone = [head, *others]
        expect(others, "started")

        began = Moment.of(head)
        tell(others, "join")
        expect(everyone, f"ready-0-{nodes}-False")
        ready = Moment.of(head)
        print(f"all are ready, for {ready.since(began).cpu_seconds:.1f} s of CPU time", file=sys.stderr)

        tell(everyone, "connect")
        expect(everyone, "connected")
        connected = Moment.of(head)

        tell(everyone, "train")
        expect(everyone, "committed")
        tell([head], "judge")
        expect([head], "judged")
        tell(others[-1:], "die")
        died = Moment.of(head)
        time.sleep(max(0, connected.seconds + pace.round_seconds(nodes) - died.seconds))
        trained = Moment.of(head)
        print(f"and {trained.since(connected).cpu_seconds:.1f} s more in training", file=sys.stderr)

        expect([head], "halted")
        halted = Moment.of(head)
        expect(others, "halted")
        expect(everyone, f"ready-1-{nodes - 1}-True")
        restart, memory = Moment.of(head).since(halted), psutil.Process(head.pid).memory_info().rss

    start, running, noticed = ready.since(began), trained.since(connected), halted.since(died)
    ids = connected.since(ready)
    cores, config = running.cpu_seconds / running.seconds, pace.paced(RendezvousConfig(nodes, nodes), nodes)
    return [
        Row(
            "Join, and form a group of all ranks",
            f"{start.cpu_seconds:.1f} s of CPU",
            f"in {start.seconds:.0f} s",
            "",
            f"at most {MOST_CPU_SECONDS} s",
            start.cpu_seconds <= MOST_CPU_SECONDS,
        ),
        Row("Share NCCL's ids", f"{ids.cpu_seconds:.1f} s of CPU", f"in {ids.seconds:.0f} s", "", "", True),
        Row(
            "Train, with a commit and a search for slow ranks",
            f"{cores:.2f} of a core",
            f"over {running.seconds:.0f} s",
            "",
            f"under {MOST_CORES}",
            cores < MOST_CORES,
        ),
        Row(
            "Notice a lost node",
            f"{noticed.seconds:.0f} s",
            f"timeout {config.node_timeout:.0f} s",
            "",
            "",
            True,
        ),
        Row(
            "Halt, restart and form the group",
            f"{restart.cpu_seconds:.1f} s of CPU",
            f"in {restart.seconds:.0f} s",
            "",
            "",
            True,
        ),
        Row("Memory by then", f"{memory / (1 << 20):.0f} MiB", "", "", "", True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=positive, default=12_500)
    nodes = parser.parse_args().nodes
    if nodes <= 2 * PROCESSES:
        parser.error(f"--nodes must be over {2 * PROCESSES}")
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < nodes + SPARE_FILES:
        sys.exit(f"the store needs a file for each node: raise `ulimit -Hn` to {nodes + SPARE_FILES}")
    rows = live_through(nodes)
    print(f"{machine()}. {nodes:,} nodes, {nodes * RANKS_PER_NODE:,} ranks; one run.\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
