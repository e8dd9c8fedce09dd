"""Judges whether ranks wait in vain for one that has left. No I/O and no clock.

A rank that has left is no fault by itself, and neither is a wait that involves it: it may have done its part
of the call, or sent its last message. A wait is in vain only if it moves no data, and if
- it needs all its peers, and one has left; or
- each of its peers has left, or waits in vain too and has no other thread that could help.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from dlaunch.collectives.pmi.server import FINALIZE
from dlaunch.launcher import formatting
from dlaunch.launcher.failure import frames, stalls
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView, Wait, described
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames

# How long a rank must have been gone, and a wait quiet: what was sent last may still be on its way.
PATIENCE = 2.5
_COLLECTIVE = re.compile("barrier|b(road)?cast|reduce|gather|scatter|to_?all|scan", re.IGNORECASE)
_FRAMES_SHOWN = 4
_LINES_SHOWN = 16


@dataclass(frozen=True)
class Departure:
    rank: int
    waits: dict[int, str]  # the ranks that wait for it, and their calls


class DepartureJudge:
    def __init__(self) -> None:
        self._left_at: dict[int, float] = {}

    def observe(self, ranks: Sequence[RankView], now: float) -> Departure | None:
        """`ranks` are all of one world, with those that it has spawned."""
        # One can come back: a shell script may run a second MPI program.
        self._left_at = {rank.rank: self._left_at.get(rank.rank, now) for rank in ranks if rank.has_left}
        gone = {number for number, since in self._left_at.items() if now - since >= PATIENCE}
        exited = {rank.rank for rank in ranks if rank.state == "exited"} & gone
        waits = _in_vain(ranks, gone)
        # Ranks that have reached MPI_Finalize miss only those that exited without it.
        if any(wait.name != FINALIZE for wait in waits.values()):
            waits = {number: wait for number, wait in waits.items() if wait.name != FINALIZE}
        else:
            gone = exited
        named = gone.intersection(peer for wait in waits.values() for peer in wait.peers or ())
        suspects = named or (gone if any(wait.peers is None for wait in waits.values()) else set())
        if not suspects:
            return None
        first = min(suspects, key=lambda number: (number not in exited, self._left_at[number], number))
        calls = {number: wait.name for number, wait in waits.items() if first in (wait.peers or [first])}
        return Departure(first, calls)


def _in_vain(ranks: Sequence[RankView], gone: set[int]) -> dict[int, Wait]:
    waits = {rank.rank: rank.wait for rank in ranks if rank.wait}
    moving = {number for number, wait in waits.items() if wait.quiet < PATIENCE <= wait.seconds}
    stuck = {number: wait for number, wait in waits.items() if wait.quiet >= PATIENCE}
    # Such a rank's other threads may send anything, but not join the collective that it is in already.
    threaded = {number for number, wait in stuck.items() if wait.has_threads}
    helpers = {
        name: {number for number in threaded if stuck[number].name != name or not _COLLECTIVE.search(name)}
        for name in {wait.name for wait in stuck.values()}
    }
    while True:
        able = {rank.rank for rank in ranks} - gone - stuck.keys()
        helped = [
            number
            for number, wait in stuck.items()
            if (_has_any(wait, able) or _has_any(wait, helpers[wait.name]))
            and not (wait.needs_all and _has_any(wait, gone) and not _has_any(wait, moving))
        ]
        if not helped:
            return stuck
        for number in helped:
            del stuck[number]


def _has_any(wait: Wait, ranks: set[int]) -> bool:
    return bool(ranks) if wait.peers is None else not ranks.isdisjoint(wait.peers)


def explain(departure: Departure, ranks: Sequence[RankView]) -> Failure:
    """`ranks` have their stacks, where they could be had."""
    left = next(rank for rank in ranks if rank.rank == departure.rank)
    waiters = [rank for rank in ranks if rank.rank in departure.waits]
    calls = formatting.some(sorted(set(departure.waits.values())), limit=3)
    how = "exited with status 0" if left.state == "exited" else "finished without an error"
    names = RankNames.of(ranks).describe(*departure.waits)
    message = f"left early: it {how} while {names} still needed it in {calls}"
    places = {frames.place(rank.stack) for rank in waiters}
    if len(places) == 1 and (frame := places.pop()):
        message += f", at {frame.file}:{frame.line} in {frame.function}"
    lines = stalls.grouped_stacks([rank for rank in waiters if rank.stack], _FRAMES_SHOWN)[:_LINES_SHOWN]
    if others := [rank for rank in ranks if rank.has_left and rank is not left and rank not in waiters]:
        lines.append(f"{described(others)} had left too")
    hint = "Look in it for an early return or exit, or for a loop that ends sooner than the other ranks'."
    return Failure("exit", message, 1, detail="\n".join(lines), hint=hint).of_rank(left)
