"""The stacks of ranks' workers as text, the equal ones once. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.views import Frame, RankView
from dlaunch.launcher.rank_names import RankNames

_GROUPS_SHOWN = 3  # in a report
_PLURALS = {"worker": "workers", "child": "children"}


def grouped_stacks(ranks: Sequence[RankView], limit: int | None = None) -> list[str]:
    """Those in the script's own code come first, then the rarest. A `limit` on frames also limits groups."""
    alike: dict[tuple[Frame, ...], dict[int, list[str]]] = {}
    for rank in ranks:
        for workers in rank.workers:
            alike.setdefault(tuple(workers.stack), {}).setdefault(rank.rank, []).extend(workers.processes)
    ordered = sorted(alike, key=lambda stack: (all(frame.is_library for frame in stack), len(alike[stack])))
    shown = ordered if limit is None else ordered[:_GROUPS_SHOWN]
    lines, names = [], RankNames.of(ranks)
    for stack in shown:
        lines += [f"{_names(alike[stack], names)}:", *(f"  {line}" for line in frames.render(stack, limit))]
    if unshown := sum(len(names) for stack in ordered[len(shown) :] for names in alike[stack].values()):
        lines.append(f"{formatting.count(unshown, 'more worker')} elsewhere")
    return lines


def _names(by_rank: Mapping[int, Sequence[str]], rank_names: RankNames) -> str:
    """As "workers 0-3 of ranks 0, 2; worker 1 of rank 1"."""
    ranks: dict[str, list[int]] = {}
    for rank, processes in sorted(by_rank.items()):
        parts = [name.partition(" ") for name in processes]
        for kind, plural in _PLURALS.items():
            if numbers := [int(number) for word, _, number in parts if word == kind]:
                named = f"{plural if len(numbers) > 1 else kind} {formatting.ranges(numbers)}"
                ranks.setdefault(named, []).append(rank)
    names = [f"{named} of {rank_names.describe(*numbers)}" for named, numbers in ranks.items()]
    return "; ".join(names[:4]) + ("; and others" if names[4:] else "")
