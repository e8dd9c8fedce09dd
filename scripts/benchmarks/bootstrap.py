"""Time the exchange of a group's id under the unified bootstrap, beside the legacy one, on real ranks.

Prints a Markdown table. Run it on an otherwise idle machine.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
from functools import partial

from measure import JOBS, interleave, machine, output_of, positive, program, table

from dlaunch.collectives.flags import UNIFIED_COMM

FLAG_VALUES = {"unified": "true", "legacy": "false"}
GROUPS = {"first": "The first group", "later": "A later group"}


def exchange(ranks: int, flag: str, times: dict[str, list[float]]) -> float:
    """Adds to `times` the seconds from the first rank's start until the last has the id."""
    launcher = ["env", f"{UNIFIED_COMM}={flag}", program("dlaunch"), "--nproc", str(ranks)]
    output = output_of([*launcher, str(JOBS / "share_ids.py")])
    for group in GROUPS:
        spans = re.findall(rf"{group}=([\d.]+),([\d.]+);", output)
        if len(spans) != ranks:
            sys.exit(f"{len(spans)} of {ranks} ranks reported:\n{output}")
        times[group].append(max(float(end) for _, end in spans) - min(float(began) for began, _ in spans))
    return times["first"][-1]


def rows(ranks: int, repeats: int) -> list[list[str]]:
    times: dict[str, dict[str, list[float]]] = {name: {group: [] for group in GROUPS} for name in FLAG_VALUES}
    jobs = {name: partial(exchange, ranks, flag, times[name]) for name, flag in FLAG_VALUES.items()}
    interleave(jobs, repeats)
    found = []
    for group, case in GROUPS.items():
        unified, legacy = (statistics.median(times[name][group][1:]) for name in FLAG_VALUES)
        cells = [f"{unified * 1e3:,.1f} ms", f"{legacy * 1e3:,.1f} ms", f"{legacy / unified:.1f}x as fast"]
        found.append([f"{case}, {ranks} ranks", *cells])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=positive, default=[8, 64])
    parser.add_argument("--repeats", type=positive, default=5)
    options = parser.parse_args()
    if 1 in options.ranks:
        parser.error("a world of one exchanges no id")

    cells = [row for ranks in options.ranks for row in rows(ranks, options.repeats)]
    print(f"{machine()}.")
    print(f"The median of {options.repeats} interleaved jobs.\n")
    print(table(["Case", "Unified", "Legacy", "Ratio"], cells))


if __name__ == "__main__":
    main()
