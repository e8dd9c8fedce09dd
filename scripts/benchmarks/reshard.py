"""Time `reshard` beside torch DTensor's `redistribute` over gloo: 4 CPU ranks, the same tensors, one job.

Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys

from measure import JOBS, machine, positive, program, records_of, table
from results import Row, headline, report

JOB = JOBS / "reshard_cases.py"
TARGET = 2.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=positive, default=9)
    repeats = parser.parse_args().repeats
    command = [program("dlaunch"), "--nproc", "4", "--device", "cpu", str(JOB), str(repeats)]
    cases = records_of(command, "timed")

    rows, ratios = [], {case["size"]: [] for case in cases}
    for case in cases:
        ratios[case["size"]].append(ratio := case["torch"] / case["dlaunch"])
        times = [f"{case[name] * 1e3:,.3f} ms" for name in ("dlaunch", "torch")]
        rows.append([case["size"], f"`{case['case']}`", *times, f"{ratio:.1f}x"])
    mean = statistics.geometric_mean(ratio for some in ratios.values() for ratio in some)
    by_size = ", ".join(f"{statistics.geometric_mean(some):.1f}x at {size}" for size, some in ratios.items())
    headline("Reshard an array, 4 ranks", "DTensor", mean)
    print(f"{machine('torch', 'mpich')}; 4 ranks, float32, medians of {repeats} rounds\n")
    print(table(["Whole array", "Conversion", "dlaunch", "DTensor", "As fast"], rows), end="\n\n")
    result = f"{mean:.1f}x as fast ({by_size})"
    return report([Row("geometric mean", "", "DTensor", result, f"at least {TARGET:g}x", mean >= TARGET)])


if __name__ == "__main__":
    sys.exit(main())
