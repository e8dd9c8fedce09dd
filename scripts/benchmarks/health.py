"""How long `dlaunch health-check` takes, and that it raises no failure on healthy hosts.

The pretend hosts need root, and share this machine's cores.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from measure import machine, table

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
from support.hosts import Cluster

TARGETS = {1: 3.0, 4: 15.0}  # seconds, by the number of hosts


def check(cluster: Cluster, nodes: int, warnings: Counter[str]) -> float:
    options = ["--nnodes", str(nodes), "--store", "tcp://node0:29400"] if nodes > 1 else []
    start = time.perf_counter()
    jobs = [cluster.launch(host, "health-check", "--json", *options) for host in cluster.hosts[:nodes]]
    statuses = [job.wait(300) for job in jobs]
    seconds = time.perf_counter() - start
    if any(statuses):
        sys.exit("healthy hosts failed the check:\n" + "".join(job.output for job in jobs))
    checks = json.loads(jobs[0].stdout)["checks"]
    warnings.update({found["name"] for found in checks if found["status"] == "warn"})
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    rows = []
    with tempfile.TemporaryDirectory() as folder, Cluster(max(TARGETS), folder) as cluster:
        os.environ["HOME"] = folder  # for the token and the records
        for nodes, target in TARGETS.items():
            warnings: Counter[str] = Counter()
            times = [check(cluster, nodes, warnings) for _ in range(runs)]
            took = f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
            warned = ", ".join(f"{name} in {count}" for name, count in warnings.items()) or "none"
            rows.append([str(nodes), took, f"{target:g} s", f"0 of {runs}", warned])
    print(machine("mpich"), end="\n\n")
    print(table(["Hosts", "Time", "Target", "Runs with a failure", "Runs with a warning"], rows))


if __name__ == "__main__":
    main()
