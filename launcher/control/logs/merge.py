"""Puts the pages of several nodes into one order. No I/O."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.chunks import Chunk, Page

# A flag beyond those that a node can set: output is missing before the next chunk.
IS_GAP = 1 << 8


@dataclass(eq=False)
class Source:
    """One node's output, as far as it has been read."""

    node_id: str
    host: str = ""
    folder: str = ""  # of its files, if it has any here
    offset: int = 0
    end: int = 0  # of what is to be read now
    has_spoken: bool = False  # it has answered, or its files are here
    has_ended: bool = False
    is_cut_short: bool = False  # it has more, but has stopped giving it
    queue: deque[Chunk] = field(default_factory=deque)
    _place: tuple[int, float] = (-1, 0.0)  # of the last chunk

    @property
    def is_behind(self) -> bool:
        return self.offset < self.end and not self.has_ended

    def take(self, page: Page, *, extends: bool) -> None:
        """A page from its offset. Unless it `extends` the reading, what was written meanwhile is left."""
        if page.start > self.offset:
            self.queue.append(Chunk(*self._place, IS_GAP))
        self.queue += page.chunks
        self._place = max([self._place, *(chunk[:2] for chunk in page.chunks)])
        self.has_spoken, self.is_cut_short = True, False
        self.has_ended |= any(chunk.flags & chunks.IS_LAST for chunk in page.chunks)
        if page.next == self.offset:
            self.give_up()
        elif extends:
            self.end = page.end
        self.offset = page.next

    def give_up(self) -> None:
        """For now: the others are not to wait for it."""
        self.is_cut_short |= self.is_behind
        self.end = self.offset

    @property
    def horizon(self) -> tuple[float, float]:
        """No chunk that is yet to be read is earlier."""
        return self._place if self.is_behind else (math.inf, 0)


def ready(sources: Collection[Source]) -> list[tuple[Source, Chunk]]:
    """Takes the chunks that no unread one comes before."""
    horizon = min((source.horizon for source in sources), default=(0, 0))
    taken = []
    for source in sources:
        while source.queue and source.queue[0][:2] <= horizon:
            taken.append((source, source.queue.popleft()))
    return sorted(taken, key=lambda each: each[1][:2])
