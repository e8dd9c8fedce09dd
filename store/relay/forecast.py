"""Guesses which of a node's ranks are about to ask for the same thing. No I/O.

Ranks run one program, so those that shared the last request are likely to share the next. A wrong guess costs
a short delay or one more request, and never changes a result. Sets of ranks are masks, by local rank.
"""

from __future__ import annotations

from collections.abc import Hashable

_REMEMBERED = 4096


class _Wave:
    """The ranks that have asked for one thing. It ends when one of them asks again."""

    __slots__ = ("asked", "unanswered")

    def __init__(self) -> None:
        self.asked = self.unanswered = 0


class _Rank:
    __slots__ = ("answered", "open_requests", "topics", "waves")

    def __init__(self) -> None:
        self.answered = _Wave()  # its latest that is over
        self.open_requests = 0
        self.topics: set[int] = set()  # since its last barrier
        self.waves: dict[int, _Wave] = {}  # its latest of each kind of request


class Forecaster:
    """For one world's ranks on the node."""

    def __init__(self, local_size: int) -> None:
        self.everyone = (1 << local_size) - 1
        self.blocked = 0  # in a request that is not answered yet
        self.ranks = [_Rank() for _ in range(local_size)]
        self._waves: dict[int, _Wave] = {}
        self._writers: dict[bytes, int] = {}

    def note_write(self, local_rank: int, key: bytes) -> None:
        """Whoever wrote a key is not expected to read it."""
        if len(self._writers) > _REMEMBERED:
            self._writers.clear()
        self._writers[key] = 1 << local_rank

    def begin(self, local_rank: int, kind: int, topic: Hashable, key: bytes) -> Forecast:
        rank, bit, digest = self.ranks[local_rank], 1 << local_rank, hash(topic)
        wave = self._waves.get(digest)
        if wave is None or wave.asked & bit:
            if len(self._waves) > _REMEMBERED:
                self._waves.clear()
            wave = self._waves[digest] = _Wave()
        wave.asked |= bit
        wave.unanswered |= bit
        self.blocked |= bit
        rank.open_requests += 1
        forecast = Forecast(self, rank, bit, wave, rank.waves.get(kind), self._writers.get(key, 0))
        rank.waves[kind] = wave
        forecast.is_repeat = digest in rank.topics
        if len(rank.topics) > _REMEMBERED:
            rank.topics.clear()
        rank.topics.add(digest)
        return forecast


class Forecast:
    """Of one request, until `end`."""

    __slots__ = ("_before", "_node", "_rank", "_wave", "_writer", "bit", "is_repeat")

    def __init__(
        self, node: Forecaster, rank: _Rank, bit: int, wave: _Wave, before: _Wave | None, writer: int
    ) -> None:
        self._node, self._rank, self._wave, self._before, self._writer = node, rank, wave, before, writer
        self.bit = bit
        self.is_repeat = False  # it may be polling

    def likely(self, present: int) -> int:
        """The ranks that should yet come, beyond those `present`."""
        company = self._before.asked if self._before else self.bit
        if self._wave.asked & ~company:  # the habit has changed
            company = self._node.everyone
        if not self.is_repeat:
            present |= self._wave.asked
        # One that still awaits an answer which this rank already has is merely behind.
        stuck = self._node.blocked & ~self._rank.answered.unanswered
        return company & ~(present | stuck | self._writer)

    def possible(self) -> int:
        """The ranks that have not come, and are not held up by another request."""
        return self._node.everyone & ~(self._wave.asked | self._node.blocked)

    def end(self, *, is_barrier: bool) -> None:
        rank = self._rank
        self._wave.unanswered &= ~self.bit
        rank.answered = self._wave
        rank.open_requests -= 1
        if not rank.open_requests:
            self._node.blocked &= ~self.bit
        if is_barrier:
            rank.topics.clear()
