"""Time all-reduce and a DDP step between pretend hosts, over TCP, beside gloo, MPICH and Open MPI.

Prints Markdown tables, and exits with 1 if a target is missed. It needs root, and an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from measure import COMMAND_SECONDS, JOBS, machine, positive, table
from results import Row, headline, report

from collectives import SIZES

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support import open_mpi
from support.hosts import ONLY_TCP, Cluster

MEAN, LEAST, LATENCY, STEP = 2, 0.9, 1.2, 1.2
MAIN, THREE, SLOW = "2 hosts of 4", "3 hosts of 2", "2 hosts of 4, 1 Gbit/s"
# MPICH's own two levels: one leader on a host, or several.
COMPOSITIONS = {"MPICH, one leader": "1", "MPICH, many leaders": "4"}

Costs = dict[str, dict[int, list[float]]]  # a call's seconds and bytes, by contender and size

_ports = count(29400)


def printed(cluster: Cluster, ranks: Sequence[int], tag: str, *command: object, **env: str) -> Any:
    jobs = cluster.launch_job(ranks, "--device", "cpu", *command, port=next(_ports), env=ONLY_TCP | env)
    failed = any(job.wait(COMMAND_SECONDS) for job in jobs)
    found = re.search(rf"\b{tag} (\{{.*)", jobs[0].stdout)
    if failed or not found:
        sys.exit(f"{command} failed:\n" + "".join(job.output for job in jobs))
    return json.loads(found[1])


def all_reduces(
    cluster: Cluster, ranks: Sequence[int], rounds: int, labels: Mapping[str, str], **env: str
) -> Costs:
    """`labels` has each contender's name in the tables."""
    print(*labels.values(), sep="; ", file=sys.stderr)
    results = printed(cluster, ranks, "results", JOBS / "all_reduce_between_hosts.py", rounds, *labels, **env)
    return {label: {size: results[str(size)][name] for size in SIZES} for name, label in labels.items()}


def measure(cluster: Cluster, rounds: int) -> tuple[dict[str, Costs], dict[str, float]]:
    usual = {"dlaunch": "dlaunch", "gloo": "gloo", "mpi4py": "MPICH"}
    costs = {MAIN: all_reduces(cluster, [4, 4], rounds, usual)}
    for label, composition in COMPOSITIONS.items():
        setting = {"MPIR_CVAR_ALLREDUCE_COMPOSITION": composition}
        costs[MAIN] |= all_reduces(cluster, [4, 4], min(rounds, 3), {"mpi4py": label}, **setting)
    labels = {"dlaunch": "dlaunch on Open MPI", "mpi4py": "Open MPI"}
    # As its mpiexec would set for more ranks than cores.
    setting = open_mpi.variables("wheel") | {"OMPI_MCA_mpi_yield_when_idle": "1"}
    costs[MAIN] |= all_reduces(cluster, [4, 4], rounds, labels, **setting)
    costs[THREE] = all_reduces(cluster, [2, 2, 2], rounds, usual)
    steps = printed(cluster, [2, 2], "seconds", JOBS / "torch_beside_gloo.py", "--steps-only")["step"]
    cluster.throttle(*cluster.hosts[:2], "1gbit")
    costs[SLOW] = all_reduces(cluster, [4, 4], min(rounds, 3), usual)
    return costs, steps


def shown(seconds: float, sent: float) -> str:
    unit, name = (1 << 20, "MiB") if sent >= 1 << 20 else (1 << 10, "KiB")
    return f"{seconds * 1e3:,.2f} ms, {sent / unit:,.1f} {name}"


def ratios(costs: Costs) -> list[float]:
    """From 64 KiB up, beside the faster of gloo and MPICH."""
    sizes = [size for size in SIZES if size >= 64 << 10]
    return [
        min(costs["gloo"][size][0], costs["MPICH"][size][0]) / costs["dlaunch"][size][0] for size in sizes
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=7)
    options = parser.parse_args()
    if os.geteuid() != 0 or "TEST_PYTHON_OPENMPI" not in os.environ:
        sys.exit("the pretend hosts need root, and Open MPI must be there; use scripts/benchmark as root")
    with tempfile.TemporaryDirectory() as folder, Cluster(3, folder) as cluster:
        costs, steps = measure(cluster, options.rounds)

    peer, rows = "the faster of gloo and MPICH", []
    for case, of_case in costs.items():
        mean, least = statistics.geometric_mean(ratios(of_case)), min(ratios(of_case))
        for what, ratio, target in (("geometric mean", mean, MEAN), ("worst size", least, LEAST)):
            wanted, met = (f"at least {target}x", ratio >= target) if case == MAIN else ("", True)
            rows.append(Row(f"{case}, {what}", "", peer, f"{ratio:.2f}x as fast", wanted, met))
    for ours, mpi in (("dlaunch", "MPICH"), ("dlaunch on Open MPI", "Open MPI")):
        own, theirs = costs[MAIN][ours][8][0], costs[MAIN][mpi][8][0]
        times = f"{own * 1e6:,.0f} µs", f"{mpi}: {theirs * 1e6:,.0f} µs", f"{own / theirs:.2f}x as long"
        rows.append(Row(f"{MAIN}, 8 B", *times, f"at most {LATENCY}x", own / theirs <= LATENCY))
    gain = steps["gloo"] / steps["dlaunch"]
    times = (
        f"{steps['dlaunch'] * 1e3:,.0f} ms",
        f"gloo: {steps['gloo'] * 1e3:,.0f} ms",
        f"{gain:.2f}x as fast",
    )
    rows.append(Row("DDP step, 2 hosts of 2", *times, f"at least {STEP}x", gain >= STEP))

    headline(f"All-reduce on {MAIN}", peer, statistics.geometric_mean(ratios(costs[MAIN])))
    headline("DDP step on 2 hosts of 2", "gloo", gain)
    print(f"{machine('torch', 'mpi4py', 'mpich')}. Medians of up to {options.rounds} interleaved rounds.\n")
    lines = [
        [case, name, *(shown(*by_size[size]) for size in SIZES)]
        for case, of_case in costs.items()
        for name, by_size in of_case.items()
    ]
    print(table(["Hosts", "Contender", *SIZES.values()], lines), end="\n\n")
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
