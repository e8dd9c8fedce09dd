"""Finds the place at which one rank's sampled stacks have more time than a usual rank's."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure.views import Frame, Profile
from dlaunch.launcher.frozen import dataclass

_Key = tuple[str, str, int]  # the file, the function, and a line or _WHOLE
_WHOLE, _TOP = -1, "<module>"
_INLINE = ("<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>")  # part of the function that holds them
_CLEAR = 3.0  # standard deviations
_NEAR_BEST = 0.85
_FETCHERS = ("/_utils/fetch.py", "/dataloader/fetcher.py")  # torch's and Paddle's


@dataclass(frozen=True)
class Place:
    text: str  # as in "decode (data.py:14)"
    is_distinct: bool  # the usual rank clearly spends under half as much time there
    in_worker: bool = False
    caller: str = ""  # in the same form, if it explains as much


class Samples:
    """One rank's, over several profiles: how often each function and line was on the stack."""

    def __init__(self, *, of_loading: bool) -> None:
        self._of_loading = of_loading
        self.rounds = self.in_workers = self.in_main = 0
        self._worker_rounds = 0  # of those that were seen to make a batch
        self.counts: Counter[_Key] = Counter()
        self.depths: dict[_Key, int] = {}
        self.callers: defaultdict[_Key, set[tuple[str, str]]] = defaultdict(set)  # of whole functions

    def add(self, profiles: Iterable[Profile]) -> None:
        for profile in profiles:
            is_main, is_worker = profile.process == "main", profile.process.startswith("worker")
            self.rounds, in_workers = self.rounds + profile.rounds * is_main, self.in_workers
            for frames, count in profile.folded() if is_main or self._of_loading else ():
                stack = [frame for frame in frames if frame.function not in _INLINE]
                for outer, inner in itertools.pairwise(stack):
                    self.callers[inner.file, inner.function, _WHOLE].add((outer.file, outer.function))
                if not (stack := _fetching(stack) if self._of_loading else stack):
                    continue
                self.in_workers += count * is_worker
                self.in_main += count * (not is_worker)
                telling = [frame for frame in stack if not frame.is_library] or stack
                depths = {
                    (frame.file, frame.function, line): depth
                    for depth, frame in enumerate(telling)
                    for line in (_WHOLE, frame.line)
                }
                self.counts.update(dict.fromkeys(depths, count))
                self.depths.update(depths)
            self._worker_rounds += profile.rounds * (self.in_workers > in_workers)

    @property
    def workers_busy(self) -> float:
        """The share of their time in which they make batches."""
        return self.in_workers / max(1, self._worker_rounds)


def _fetching(stack: Sequence[Frame]) -> list[Frame]:
    """The part that makes a batch. An idle worker has none."""
    for depth, frame in enumerate(stack):
        if frame.function == "fetch" and frame.file.endswith(_FETCHERS):
            return list(stack[depth + 1 :])
    return []


def commonest_place(samples: Samples) -> Place | None:
    place = extra_place(samples, Samples(of_loading=False))
    return place and dataclasses.replace(place, is_distinct=False)


def extra_place(slow: Samples, usual: Samples, least_share: float = 0.0) -> Place | None:
    """Of the places with at least this share of the time more, the innermost of the clearest.

    Clearness, and not size, picks a function that only this rank calls over a helper that all use.
    """
    scale = slow.rounds / usual.rounds if usual.rounds else 0.0
    extras = {key: count - scale * usual.counts[key] for key, count in slow.counts.items()}
    scores = {
        key: extra / math.sqrt(2 * slow.counts[key] - extra)
        for key, extra in extras.items()
        if extra > least_share * slow.rounds
    }
    distinct = {
        key: score for key, score in scores.items() if score >= _CLEAR and 2 * extras[key] >= slow.counts[key]
    }
    if not (scores := distinct or scores):
        return None
    best = max(scores.values())
    clearest = sorted(
        (key for key, score in scores.items() if score >= _NEAR_BEST * best),
        key=lambda key: (-slow.depths[key], -scores[key]),
    )
    functions = list(dict.fromkeys((file, function) for file, function, _ in clearest))
    while functions[1:] and functions[1][1] != _TOP and len(slow.callers[(*functions[0], _WHOLE)]) > 1:
        del functions[0]  # a helper says less than what it was called for

    def text(file: str, function: str) -> str:
        lines = [key for key in extras if key[:2] == (file, function) and key[2] != _WHOLE]
        line = max(lines, key=lambda key: (key in distinct, extras[key]))[2]
        return formatting.printable(f"{function} ({os.path.basename(file)}:{line})")

    callers = [
        one for one in functions[1:2] if one in slow.callers[(*functions[0], _WHOLE)] and one[1] != _TOP
    ]
    in_worker = slow.in_workers > slow.in_main
    return Place(text(*functions[0]), bool(distinct), in_worker, text(*callers[0]) if callers else "")
