"""Time torch's all-reduce and a DDP training step on the "dlaunch" back end, beside gloo.

Prints Markdown tables, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import defaultdict

from measure import JOBS, machine, positive, program, records_of, table
from results import Row, headline, report

from collectives import SIZES

JOB = str(JOBS / "torch_beside_gloo.py")
MEAN = 5

Times = dict[tuple[int, str], list[float]]  # seconds on dlaunch and on gloo, by ranks and case


def measure(options: argparse.Namespace) -> Times:
    samples = defaultdict(list)
    for turn in range(options.repeats):
        print(f"round {turn + 1}", file=sys.stderr)
        for ranks in options.ranks:
            command = [program("dlaunch"), "--device", "cpu", "--nproc", str(ranks), JOB]
            for case, seconds in records_of(command, "seconds", 1)[0].items():
                samples[ranks, case].append((seconds["dlaunch"], seconds["gloo"]))
    return {cell: list(map(statistics.median, zip(*got, strict=True))) for cell, got in samples.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=positive, default=[2, 8])
    parser.add_argument("--repeats", type=positive, default=2)
    options = parser.parse_args()

    times = measure(options)
    lines, ratios, steps = [], [], []
    for ranks in options.ranks:
        for size, label in SIZES.items():
            ours, gloo = times[ranks, str(size)]
            ratios.append(gloo / ours)
            lines.append(
                [str(ranks), label, f"{ours * 1e6:,.1f}", f"{gloo * 1e6:,.1f}", f"{ratios[-1]:.2f}x"]
            )
        ours, gloo = times[ranks, "step"]
        shown = f"{ours * 1e3:,.0f} ms", f"gloo: {gloo * 1e3:,.0f} ms", f"{gloo / ours:.2f}x as fast"
        steps.append(Row(f"DDP step, {ranks} ranks", *shown, "", True))
    mean = statistics.geometric_mean(ratios)
    headline("torch's all-reduce on one host", "gloo", mean)
    print(f"{machine('torch', 'mpich')}. Medians of interleaved rounds in one job.\n")
    print(table(["Ranks", "Size", "dlaunch", "gloo", "As fast"], lines), end="\n\n")
    target = Row(
        "all-reduce, geometric mean", "", "gloo", f"{mean:.2f}x as fast", f"at least {MEAN}x", mean >= MEAN
    )
    return report([target, *steps])


if __name__ == "__main__":
    sys.exit(main())
