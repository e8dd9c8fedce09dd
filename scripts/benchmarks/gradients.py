"""Measure GradientSync on 200 small float32 tensors: fuse_all_reduce beside all_reduce, in one job.

Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Iterator

from measure import JOBS, Sample, machine, positive, program, records_of
from results import Row, report

LIBRARIES = {"numpy": "NumPy", "torch": "torch", "paddle": "Paddle"}
GRADIENTS = 200
TARGET = 5


def microseconds(sample: Sample) -> str:
    return f"{sample.median * 1e6:,.0f} µs ({sample.least * 1e6:,.0f} to {sample.most * 1e6:,.0f})"


def measure(ranks: int, libraries: list[str], repeats: int) -> Iterator[Row]:
    command = [program("dlaunch"), "--device", "cpu", "--nproc", str(ranks), str(JOBS / "gradient_steps.py")]
    command += [str(GRADIENTS), str(repeats), *libraries]
    for library, rounds in records_of(command, "rounds", len(libraries)):
        fused, apart = (
            Sample(statistics.median(times), min(times), max(times))
            for times in (rounds["fuse_all_reduce"], rounds["all_reduce"])
        )
        ratio = apart.median / fused.median
        yield Row(
            f"`fuse_all_reduce`, {LIBRARIES[library]}, {ranks} ranks",
            microseconds(fused),
            f"`all_reduce`: {microseconds(apart)}",
            f"{ratio:.1f}x as fast",
            f"at least {TARGET}x",
            ratio >= TARGET,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--ranks", nargs="+", type=positive, default=[2, 4])
    parser.add_argument("--repeats", type=positive, default=5)
    options = parser.parse_args()
    if 1 in options.ranks:
        parser.error("--ranks must be 2 or more, since one rank communicates nothing")

    rows = [row for ranks in options.ranks for row in measure(ranks, options.only, options.repeats)]
    print(f"{machine('numpy', 'torch', 'paddlepaddle', 'mpi4py', 'mpich')}.")
    print(
        f"One step of {GRADIENTS} float32 gradients of 16 to 256 elements; "
        f"the median and range of {options.repeats} interleaved rounds.\n"
    )
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
