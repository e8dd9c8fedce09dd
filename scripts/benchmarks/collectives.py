"""Time all-reduce on one host beside MPICH and Open MPI, and dlaunch's wrapper beside raw mpi4py.

Prints Markdown tables, and exits with 1 if a target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from measure import JOBS, machine, positive, program, records_of, table
from results import Row, headline, report

JOB = str(JOBS / "host_all_reduce.py")
SIZES = {8: "8 B", 64 << 10: "64 KiB", 1 << 20: "1 MiB", 16 << 20: "16 MiB"}
MEAN, LEAST, OVERHEAD = 2.5, 0.8, 1.1

Times = dict[tuple[str, int, int], float]  # µs, by contender, ranks and bytes


def commands(ranks: int) -> dict[str, list[str]]:
    python = os.environ.get("TEST_PYTHON_OPENMPI") or sys.exit("Open MPI is missing; use scripts/benchmark")
    ours = [program("dlaunch"), "--device", "cpu", "--nproc", str(ranks), JOB]
    open_mpi = [str(Path(python).with_name("mpiexec")), "--allow-run-as-root", "--oversubscribe"]
    return {
        "shared": [*ours, "dlaunch"],
        "mpich": [program("mpiexec"), "-n", str(ranks), sys.executable, JOB, "mpi4py"],
        "openmpi": [*open_mpi, "-n", str(ranks), python, JOB, "mpi4py"],
        "fallback": [*ours, "dlaunch_on_mpi", "mpi4py"],
    }


def measure(options: argparse.Namespace) -> Times:
    samples = defaultdict(list)
    for turn in range(options.repeats):
        print(f"round {turn + 1}", file=sys.stderr)
        for ranks in options.ranks:
            for job, command in commands(ranks).items():
                for size, seconds in records_of(command, "seconds", 1)[0].items():
                    for name, value in seconds.items():
                        samples[f"{job} {name}", ranks, int(size)].append(value * 1e6)
    return {cell: statistics.median(got) for cell, got in samples.items()}


def memcpy_microseconds(size: int) -> float:
    copy = partial(np.copyto, np.ones(size, np.uint8), np.ones(size, np.uint8))
    return statistics.median(timeit.repeat(copy, number=10, repeat=15)) * 1e5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=positive, default=[2, 8])
    parser.add_argument("--repeats", type=positive, default=5)
    options = parser.parse_args()

    times = measure(options)
    columns = (
        "shared dlaunch",
        "mpich mpi4py",
        "openmpi mpi4py",
        "fallback dlaunch_on_mpi",
        "fallback mpi4py",
    )
    copies = {size: memcpy_microseconds(size) for size in SIZES if size >= 1 << 20}
    lines, ratios, overheads = [], [], []
    for ranks in options.ranks:
        for size, label in SIZES.items():
            ours, mpich, openmpi, wrapped, raw = (times[column, ranks, size] for column in columns)
            ratios.append(min(mpich, openmpi) / ours)
            overheads += [wrapped / raw] * (size >= 64 << 10)
            rates = (
                f"{ranks * size / ours / 1e3:.1f} of {size / copies[size] / 1e3:.1f}"
                if size in copies
                else ""
            )
            shown = [f"{value:,.1f}" for value in (ours, mpich, openmpi)]
            lines.append([str(ranks), label, *shown, f"{ratios[-1]:.2f}x", rates, f"{wrapped / raw:.2f}x"])
    mean, least, worst = statistics.geometric_mean(ratios), min(ratios), max(overheads)
    headline("All-reduce on one host", "the faster MPI", mean)
    print(f"{machine('numpy', 'mpi4py', 'mpich')}. The median of {options.repeats} interleaved runs.")
    print("The rate counts all ranks' results, beside one core's memcpy. The wrapper is dlaunch on MPICH")
    print("without the C extension, as a multiple of raw mpi4py's time in the same job.\n")
    header = ["Ranks", "Size", "dlaunch", "MPICH", "Open MPI", "As fast", "GB/s, of memcpy's", "Wrapper"]
    print(table(header, lines), end="\n\n")
    peer = "the faster MPI"
    return report(
        [
            Row("geometric mean", "", peer, f"{mean:.2f}x as fast", f"at least {MEAN}x", mean >= MEAN),
            Row("worst cell", "", peer, f"{least:.2f}x as fast", f"at least {LEAST}x", least >= LEAST),
            Row(
                "wrapper, from 64 KiB",
                "",
                "mpi4py",
                f"{worst:.2f}x as long",
                f"at most {OVERHEAD}x",
                worst <= OVERHEAD,
            ),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
