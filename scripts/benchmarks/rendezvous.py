"""Time the rendezvous at two sizes on both stores, and beside torch's c10d rendezvous.

Simulated agents run the real code over loopback, a fixed number to a process, with the store in a process
of its own. Time runs from the word to join until every node has its rank, connecting included. Memory is
what all these processes have gained by then.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
from measure import COMMAND_SECONDS, JOBS, interleave, machine, positive, user_environment
from results import Row, faster, headline, report

from dlaunch.store import connect

AGENTS = [sys.executable, str(JOBS / "agents.py")]
AGENTS_PER_PROCESS = 50
# Ten times the nodes may cost twelve times as much.
OVER_LINEAR = 1.2


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float


@contextlib.contextmanager
def started(*command: str) -> Iterator[subprocess.Popen[str]]:
    # Otherwise torch's first node also serves a second store, which is no part of the rendezvous.
    env = {**user_environment(), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    # A TCPStore asks DNS for the name of a loopback peer, which can take seconds, and warns if it gets none.
    env |= {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        limit = threading.Timer(COMMAND_SECONDS, process.kill)
        limit.start()
        try:
            yield process
        finally:
            limit.cancel()
            process.kill()


def hear(process: subprocess.Popen[str]) -> list[str]:
    assert process.stdout
    return process.stdout.readline().split() or sys.exit(f"{process.args!r} ended early")


def nudge(processes: list[subprocess.Popen[str]]) -> None:
    for process in processes:
        print(file=process.stdin, flush=True)


def start_store(stack: contextlib.ExitStack, kind: str) -> tuple[subprocess.Popen[str], str]:
    if kind != "redis":
        server = stack.enter_context(started(*AGENTS, "serve", "c10d" if kind == "c10d" else "dlaunch"))
        return server, hear(server)[0]
    redis = shutil.which("redis-server") or sys.exit("redis-server is missing; install it, or use --only")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(folder)]
    server = stack.enter_context(started(redis, *options, "--logfile", str(folder / "log")))
    url = f"redis://127.0.0.1:{port}"
    connect(url, token="").close()
    return server, url


def usage(processes: list[subprocess.Popen[str]]) -> tuple[float, int]:
    watched = [psutil.Process(process.pid) for process in processes]
    return sum(sum(one.cpu_times()[:2]) for one in watched), sum(one.memory_info().rss for one in watched)


def rendezvous(kind: str, nodes: int, costs: list[Cost]) -> float:
    with contextlib.ExitStack() as stack:
        server, address = start_store(stack, kind)
        command = [*AGENTS, "c10d" if kind == "c10d" else "dlaunch", address, str(nodes)]
        players = [
            stack.enter_context(started(*command, str(first), str(min(first + AGENTS_PER_PROCESS, nodes))))
            for first in range(0, nodes, AGENTS_PER_PROCESS)
        ]
        for player in players:
            hear(player)
        cpu_before, memory_before = usage([server, *players])
        start = time.monotonic()
        nudge(players)
        reports = [hear(player) for player in players]
        cpu, memory = usage([server, *players])
        if sorted(int(rank) for report in reports for rank in report[1:]) != list(range(nodes)):
            sys.exit(f"{kind}: {nodes} nodes did not get the ranks 0 to {nodes - 1}")
        nudge(players)
        if any(player.wait() for player in players):
            sys.exit(f"{kind}: {nodes} nodes did not end well")
    seconds = max(float(report[0]) for report in reports) - start
    costs.append(Cost(seconds, cpu - cpu_before, (memory - memory_before) / (1 << 20)))
    return seconds


def scale_rows(kind: str, options: argparse.Namespace) -> list[Row]:
    few, many = options.nodes
    costs: dict[int, list[Cost]] = {few: [], many: []}
    interleave(
        {str(nodes): partial(rendezvous, kind, nodes, costs[nodes]) for nodes in costs}, options.repeats
    )
    limit, rows = OVER_LINEAR * many / few, []
    for index, (name, unit) in enumerate([("time", "s"), ("CPU time", "s"), ("memory", "MiB")]):
        small, large = (statistics.median(cost[index] for cost in costs[nodes][1:]) for nodes in (few, many))
        ratio = large / small if small > 0 else float("inf")
        judged = name != "CPU time"
        rows.append(
            Row(
                f"{many:,} nodes, {kind} store, {name}",
                f"{large:.3g} {unit}",
                f"{few:,} nodes: {small:.3g} {unit}",
                f"{ratio:.1f}x as much",
                f"at most {limit:g}x" if judged else "",
                ratio <= limit or not judged,
            )
        )
    return rows


def c10d_rows(options: argparse.Namespace) -> list[Row]:
    nodes = options.c10d_nodes
    times = interleave(
        {kind: partial(rendezvous, kind, nodes, []) for kind in ("tcp", "c10d")}, options.repeats
    )
    headline(f"Rendezvous of {nodes} nodes", "torch's c10d", times["c10d"].median / times["tcp"].median)
    return [faster(f"{nodes} nodes, tcp store, time", times["tcp"], "c10d", times["c10d"], 5)]


CASES = {"tcp": partial(scale_rows, "tcp"), "redis": partial(scale_rows, "redis"), "c10d": c10d_rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--nodes", nargs=2, type=positive, default=[100, 1000], metavar=("FEW", "MANY"))
    parser.add_argument("--c10d-nodes", type=positive, default=64)
    parser.add_argument("--repeats", type=positive, default=5)
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    rows: list[Row] = []
    for case in options.only:
        print(f"measuring {case}", file=sys.stderr)
        rows += CASES[case](options)
    print(f"{machine('torch', 'redis')}.")
    print(f"{AGENTS_PER_PROCESS} agents to a process; the median of {options.repeats} interleaved runs.\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
