"""Decides when a suspicion has become a finding, and whose stacks to sample meanwhile.

A suspicion must hold in block after block, and starts anew when it does not. Each is reported once.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from dlaunch.launcher.failure.views import Profile
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.slow import rules, stacks, wording
from dlaunch.launcher.slow.comparison import Block
from dlaunch.launcher.slow.rules import Suspicion
from dlaunch.launcher.slow.stacks import Place, Samples
from dlaunch.launcher.steps.figures import SlowRank
from dlaunch.launcher.steps.work import NodeWork

_MOST_FINDINGS, _MOST_CASES = 8, 5
_ENOUGH_ROUNDS = 1000
_PLACE_EXPLAINS = 0.4  # of the extra time, at least
_SEARCH_SECONDS = 8.0  # for a distinct place, before a less clear one will do
_ROUNDS_TO_COMPARE = 600
_LONGEST_SEARCH, _LONGEST_CASE = 20.0, 300.0  # after the second, old samples no longer clear a suspect
_SAMPLING_AT_ONCE, _SAMPLING_SHARE = 60.0, 0.02  # so that a job on the edge is not sampled for ever


@dataclass(frozen=True)
class Finding:
    text: str
    slow: list[SlowRank]  # empty if no rank is to blame


class _Case:
    def __init__(self, suspicion: Suspicion, seconds: float) -> None:
        self.suspicion, self.seconds, self.blocks = suspicion, seconds, 1
        wanted = suspicion.sampled if suspicion.cause in ("function", "data") else ()
        self.samples = {rank: Samples(of_loading=suspicion.cause == "data") for rank in wanted}

    def verdict(self) -> tuple[Suspicion, Place | None] | None:
        """Once it is proven."""
        place = self._place()
        if self.blocks < 2 or not (one := self.beside_workers()):
            return None
        if place and place.is_distinct:
            return one, place
        has_lasted = self.seconds >= max(one.must_last, _SEARCH_SECONDS if self.samples else 0.0)
        # Workers that are nearly as busy as each other take many samples to tell apart.
        is_close = one.usual != self.suspicion.usual or one.detail == "workers"
        is_sampled = all(samples.rounds >= _ROUNDS_TO_COMPARE for samples in self.samples.values())
        is_sure = not is_close or is_sampled or self.seconds >= _LONGEST_SEARCH
        return (one, place) if has_lasted and is_sure else None

    def beside_workers(self) -> Suspicion | None:
        """What the stacks of DataLoader workers leave of the suspicion."""
        one = self.suspicion
        busy, usual_busy, *_ = *(samples.workers_busy for samples in self.samples.values()), 0.0, 0.0
        if one.detail == "workers" or (busy and one.ranks):
            return rules.beside_usual_workers(one, busy, usual_busy)
        return one

    def _place(self) -> Place | None:
        one, samples = self.suspicion, list(self.samples.values())
        if one.kind == "data-bound":
            return stacks.commonest_place(samples[0])
        if len(samples) < 2 or not samples[1].rounds:  # its commonest place would prove nothing
            return None
        share = _PLACE_EXPLAINS * (one.work - one.usual) / one.seconds if one.cause == "function" else 0.0
        place = stacks.extra_place(samples[0], samples[1], min(share, _PLACE_EXPLAINS))
        return place or (stacks.commonest_place(samples[0]) if one.cause == "data" else None)


def _explains(other: Suspicion, one: Suspicion) -> bool:
    if one.kind == "in turn":  # slow ranks take turns at being the slowest, and so do loaders
        return bool(other.ranks) or (other.kind == "data-bound" and one.cause == "data")
    return one.kind == "rank" and other.kind == "host" and other.host == one.host


class SlowJudge:
    """For a whole job: what it has said in one attempt, it does not say again in the next."""

    def __init__(self) -> None:
        self._blocks: deque[Block] = deque(maxlen=rules.WINDOWS[-1])
        self._cases: dict[object, _Case] = {}
        self._said: dict[object, Suspicion] = {}
        self._sampling_left = _SAMPLING_AT_ONCE
        self.names = RankNames()

    @property
    def named(self) -> tuple[int, ...]:
        return tuple(one.ranks[0] for one in self._said.values() if one.kind == "rank")

    @property
    def has_suspects(self) -> bool:
        return any(case.seconds < 2 * _LONGEST_SEARCH or case.blocks < 2 for case in self._cases.values())

    def interrupt(self) -> None:
        """A new attempt, a debugger or dlaunch itself has made the steps so far useless."""
        self._blocks.clear()
        self._cases.clear()

    def observe(self, nodes: Sequence[NodeWork], seconds: float) -> list[Finding]:
        """The next block of steps, which took this long."""
        self._blocks.append(Block(nodes, seconds))
        self._sampling_left = min(self._sampling_left + _SAMPLING_SHARE * seconds, _SAMPLING_AT_ONCE)
        blocks, earlier, self._cases = list(self._blocks), self._cases, {}
        news = list(filter(self._is_news, rules.suspicions(blocks)))
        news.sort(key=lambda one: (bool(one.ranks), -one.excess))
        for one in news[:_MOST_CASES]:
            case = earlier.get(one.key)
            if case and case.suspicion.cause == one.cause and case.seconds < _LONGEST_CASE + 4 * seconds:
                case.suspicion, case.seconds, case.blocks = one, case.seconds + seconds, case.blocks + 1
            else:
                case = _Case(one, sum(block.seconds for block in blocks[-rules.WINDOWS[0] :]))
            self._cases[one.key] = case
        findings, standing = [], list(filter(None, map(_Case.beside_workers, self._cases.values())))
        for key, case in list(self._cases.items()):
            if any(_explains(other, case.suspicion) for other in standing):
                continue
            if (verdict := case.verdict()) and self._is_news(one := verdict[0]):
                self._said[one.key] = one
                del self._cases[key]
                findings.append(Finding(*wording.describe(*verdict, self.names)))
        return findings

    def _is_news(self, one: Suspicion) -> bool:
        said = self._said.values()
        if one.key in self._said or len(said) >= _MOST_FINDINGS:
            return False
        return not any(_explains(other, one) for other in said)

    def to_sample(self) -> set[int]:
        """The ranks whose stacks would help now."""
        wanted = (pair for case in self._cases.values() for pair in case.samples.items())
        return {
            rank for rank, samples in wanted if samples.rounds < _ENOUGH_ROUNDS and self._sampling_left > 0
        }

    def add_profiles(self, profiles: Sequence[Profile], seconds: float) -> None:
        self._sampling_left -= seconds
        for case in self._cases.values():
            for rank, samples in case.samples.items():
                samples.add(profile for profile in profiles if profile.rank == rank)
