"""How the probers work in step through the store, though any of them may freeze.

Nobody leads. Each runs the same check, does its own part of each step, and reads everyone's answers. A
step's time and each answer are fixed by compare-and-set, and a prober that is waited for in vain has an
empty answer fixed for it. So all see the same, and take the same next step.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from dlaunch.launcher import codec
from dlaunch.store import Store, StoreTimeout
from dlaunch.store.retry import Deadline

P = TypeVar("P")
A = TypeVar("A")


class OutOfTime(Exception):
    """The check's time limit allows no further step."""


class Lockstep:
    """`find_frozen` asks the agents which of these probers cannot answer."""

    def __init__(
        self,
        store: Store,
        me: int,
        patience: float,
        time_limit: float,
        find_frozen: Callable[[Collection[int]], Collection[int]],
    ) -> None:
        self._store, self._me, self._patience, self._find_frozen = store, me, patience, find_frozen
        self._deadline, self._steps = Deadline(time_limit), itertools.count()
        self.silent: dict[
            int, str
        ] = {}  # the probers that failed to answer, and at what. None is asked again
        self.was_cut_short = False  # the last step had less time than it asked for

    def allow(self, seconds: float) -> float:
        """For the next step: that much, if the time limit leaves it."""
        proposed = str(min(seconds, self._deadline.left)).encode()
        allowed = float(self._store.compare_set(f"allowed/{next(self._steps)}", None, proposed) or 0)
        if not allowed:
            raise OutOfTime
        self.was_cut_short = allowed < seconds
        return allowed

    def step(
        self, name: str, parts: Mapping[int, P], work: Callable[[P], A], answer: type[A], seconds: float
    ) -> dict[int, A]:
        """Each prober that has a part does `work` on it. Returns the answers of those that gave one."""
        store, overdue = self._store.prefixed(str(next(self._steps))), Deadline(seconds + self._patience)
        asked = sorted(parts.keys() - self.silent.keys())
        if self._me in asked:
            store.compare_set(str(self._me), None, codec.dumps(work(parts[self._me])))
        answers = dict(zip(asked, self._collect(store, asked, overdue), strict=True))
        self.silent.update((who, name) for who, data in answers.items() if not data)
        return {who: codec.loads(answer, data) for who, data in answers.items() if data}

    def _collect(self, store: Store, asked: list[int], overdue: Deadline) -> list[bytes]:
        turns = itertools.count()
        while asked:
            try:
                return store.multi_get(list(map(str, asked)), timeout=min(self._patience, overdue.left))
            except StoreTimeout as timeout:
                missing: Collection[int] = list(map(int, timeout.missing))
            if overdue.left:  # one prober asks for all
                missing = self._find_frozen(missing) if store.add(f"asked/{next(turns)}") == 1 else ()
            for who in missing:
                store.compare_set(str(who), None, b"")
        return []
