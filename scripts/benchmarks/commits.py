"""Measure what a `State` costs an ordinary DDP job: the time blocked in commits, and the agent's memory.

Prints a Markdown table, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from measure import JOBS, Sample, free_port, machine, positive, records_of
from results import Row, report
from training import dlaunch

RANKS, LAYERS = 4, 8
# Replicated values are not copied to another node, so on two nodes each rank also has this much of its own.
OWN_MEBIBYTES = 24
MOST_GROWTH = 1.25  # over linear

Record = dict[str, Any]


def run(cache: str, nodes: int, *arguments: object) -> list[Record]:
    """All ranks' records."""
    launcher = [*dlaunch(RANKS // nodes, cache), "--max-restarts", "0"]
    if nodes > 1:
        launcher = ["env", f"DLAUNCH_TOKEN={os.urandom(16).hex()}", *launcher, "--nnodes", str(nodes)]
        launcher += ["--store", f"tcp://127.0.0.1:{free_port()}", "--job-id", "benchmark"]
    command = ["sh", "-c", 'export AGENT_PID=$$; exec "$@"', "sh", *launcher]
    command += [str(JOBS / "commit_cost.py"), *map(str, arguments)]
    with ThreadPoolExecutor(nodes) as pool:
        found = pool.map(lambda _: records_of(command, "cost", RANKS // nodes), range(nodes))
        return [record for records in found for record in records]


def slowest(records: list[Record], key: str) -> Sample:
    return Sample.of([max(turn) for turn in zip(*(record[key] for record in records), strict=True)])


def held(records: list[Record]) -> int:
    return max(record["held"] for record in records)


def mebibytes(size: float) -> str:
    return f"{size / (1 << 20):,.0f} MiB"


def blocked_row(records: list[Record]) -> Row:
    ours, copy = slowest(records, "commits"), slowest(records, "copies")
    case, ratio = f"Blocked in a commit of {mebibytes(records[0]['replicated'])}", ours.median / copy.median
    beside = f"a plain copy: {copy.milliseconds()}"
    return Row(case, ours.milliseconds(), beside, f"{ratio:.2f}x as long", "at most 1.5x", ratio <= 1.5)


def memory_row(case: str, records: list[Record], copied: int = 0) -> Row:
    state = records[0]["replicated"] + records[0]["own"]
    beside = f"its node's state: {mebibytes(state)}" + (
        f"; the other's own: {mebibytes(copied)}" * bool(copied)
    )
    most, ours = 3 * state + copied, held(records)
    ratio, target = f"{ours / state:.2f}x the state", f"at most {mebibytes(most)}"
    return Row(f"The agent's memory, {case}", mebibytes(ours), beside, ratio, target, state <= ours <= most)


def growth_row(what: str, scale: int, growth: float) -> Row:
    case, linear = f"{what}, at {scale} times the size", growth / scale
    target = f"at most {MOST_GROWTH}x linear"
    return Row(case, f"{growth:.1f}x as much", "", f"{linear:.2f}x linear", target, linear <= MOST_GROWTH)


def auto_rows(records: list[Record]) -> list[Row]:
    committing, agent = (max(record[key] for record in records) for key in ("committing", "agent"))
    step, plain = (statistics.mean(record[key] for record in records) for key in ("step", "plain"))
    parts, cost = f"{committing:.2%} in commits, {agent:.2%} of the cores in the agent", committing + agent
    times = f"{step * 1e3:.0f} ms", f"without commits: {plain * 1e3:.0f} ms", f"{step / plain:.3f}x as long"
    return [
        Row('`every="auto"`, share of the time', parts, "", f"{cost:.2%}", "at most 2%", cost <= 0.02),
        Row('`every="auto"`, a step', *times, "", True),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=positive, default=7)
    parser.add_argument("--scale", type=positive, default=10, help="the size of the large model")
    parser.add_argument("--steps", type=positive, default=120, help='with every="auto"')
    options = parser.parse_args()
    if options.steps < 5:
        parser.error("--steps must be 5 or more")

    scale, repeats = options.scale, options.repeats
    with tempfile.TemporaryDirectory() as cache:
        small, large = (run(cache, 1, "blocked", LAYERS * factor, 0, repeats) for factor in (1, scale))
        two_nodes = run(cache, 2, "blocked", LAYERS, OWN_MEBIBYTES, repeats)
        auto = run(cache, 1, "auto", LAYERS, 0, options.steps)
    rows = [
        blocked_row(small),
        blocked_row(large),
        growth_row(
            "Time blocked", scale, slowest(large, "commits").median / slowest(small, "commits").median
        ),
        *auto_rows(auto),
        memory_row("one node", small),
        memory_row("two nodes", two_nodes, copied=two_nodes[0]["own"]),
        growth_row("The agent's memory", scale, held(large) / held(small)),
    ]
    print(f"{machine('torch')}.")
    print(f'{RANKS} ranks; the median and range of {repeats} rounds, and {options.steps} steps for "auto".\n')
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
