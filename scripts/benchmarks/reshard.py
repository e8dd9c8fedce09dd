"""Time `reshard` beside torch DTensor's `redistribute` over gloo: 4 CPU ranks, the same tensors, one job.

Prints a Markdown table, and exits with 1 if the target is missed. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from measure import COMMAND_SECONDS, machine, program, table, user_environment
from startup import positive

JOB = Path(__file__).with_name("jobs") / "reshard_cases.py"
TARGET = 2.0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=positive, default=9)
    repeats = parser.parse_args().repeats
    command = [program("dlaunch"), "--nproc", "4", "--device", "cpu", str(JOB), str(repeats)]
    job = subprocess.run(
        command,
        env=user_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=COMMAND_SECONDS,
        check=False,
    )
    cases = [json.loads(line.partition("timed ")[2]) for line in job.stdout.splitlines() if "timed {" in line]
    if job.returncode or not cases:
        sys.exit(f"{shlex.join(command)} exited with {job.returncode}:\n{job.stdout}{job.stderr}")

    rows, ratios = [], {case["size"]: [] for case in cases}
    for case in cases:
        ratios[case["size"]].append(ratio := case["torch"] / case["dlaunch"])
        times = [f"{case[name] * 1e3:,.3f} ms" for name in ("dlaunch", "torch")]
        rows.append([case["size"], f"`{case['case']}`", *times, f"{ratio:.1f}x"])
    mean = statistics.geometric_mean(ratio for some in ratios.values() for ratio in some)
    by_size = ", ".join(f"{statistics.geometric_mean(some):.1f}x at {size}" for size, some in ratios.items())
    print(f"{machine('torch', 'mpich')}; 4 ranks, float32, medians of {repeats} rounds\n")
    print(table(["Whole array", "Conversion", "dlaunch", "DTensor", "Faster by"], rows))
    print(f"\nGeometric mean: {mean:.1f}x ({by_size}); the target is {TARGET:g}x")
    return int(mean < TARGET)


if __name__ == "__main__":
    sys.exit(main())
