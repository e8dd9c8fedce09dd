"""A node's newest output, in memory. Appending never waits for a reader."""

from __future__ import annotations

import threading
from collections import deque

from dlaunch.launcher.logs.chunks import Chunk

LIMIT = 100 << 20
RECENT = 8 << 20
_BLOCK = 256 << 10
_MOST_PARTS = 128  # more take more memory than their bytes do


class Buffer:
    """It has the last `recent` bytes, and up to LIMIT while a reader holds them. Any thread may use it."""

    def __init__(self, recent: int = RECENT) -> None:
        self._recent = recent
        self._blocks: deque[tuple[int, list[bytes]]] = deque([(0, [])])  # of whole chunks, with its offset
        self._holds: dict[object, int] = {}
        self._lock = threading.Lock()
        self.end = 0

    def append(self, chunk: Chunk) -> None:
        """It copies no large chunk: that would slow down a flood of output."""
        with self._lock:
            start, parts = self._blocks[-1]
            if self.end - start >= _BLOCK:
                if len(parts) > _MOST_PARTS:
                    parts[:] = [b"".join(parts)]
                self._blocks.append((self.end, parts := []))
                self._trim()
            parts += (head := chunk.head(), chunk.data)
            self.end += len(head) + len(chunk.data)

    def read(self, offset: int) -> tuple[int, bytes]:
        """Some whole chunks, from that offset or else the oldest; and where they start."""
        with self._lock:
            start, parts = next(
                (each for each in reversed(self._blocks) if each[0] <= offset), self._blocks[0]
            )
            return max(start, offset), b"".join(parts)[max(offset - start, 0) :]

    def hold(self, reader: object, offset: int) -> None:
        with self._lock:
            self._holds[reader] = offset
            self._trim()

    def release(self, reader: object) -> None:
        with self._lock:
            self._holds.pop(reader, None)
            self._trim()

    def _trim(self) -> None:
        wanted = max(min([self.end - self._recent, *self._holds.values()]), self.end - LIMIT)
        while len(self._blocks) > 1 and self._blocks[1][0] <= wanted:
            self._blocks.popleft()
