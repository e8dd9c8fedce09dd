"""Each step's batch of indices, as a function of the step and the seed.

The epochs lie end to end, and step s has the positions from s * batch_size on. A batch may span two epochs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.reshard.boxes import part_of

Words = NDArray[np.uint64]

_ROUNDS = 24  # two indices keep their distance with a chance of 2**-_ROUNDS
_AT_ONCE = 2048  # indices, over which NumPy's overhead for each call is spread


class Start(NamedTuple):
    step: int
    rank: int
    size: int


class Batches:
    """Each iteration begins anew, at the step that is then the first unfinished one."""

    def __init__(self, length: int, batch_size: int, seed: int | None, start: Callable[[], Start]) -> None:
        """Without a seed, the indices are in order."""
        self._length, self._batch_size, self._seed, self._start = length, batch_size, seed, start
        self._iterator: Iterator[list[int]] | None = None

    def __iter__(self) -> Iterator[list[int]]:
        return self._from(self._start())

    def __next__(self) -> list[int]:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def _from(self, start: Start) -> Iterator[list[int]]:
        share = np.arange(*part_of((0, self._batch_size), start.rank, start.size), dtype=np.uint64)
        count = max(1, _AT_ONCE // max(1, len(share)))
        for first in itertools.count(start.step, count):
            steps = np.arange(first, first + count, dtype=np.uint64)
            positions = steps[:, None] * np.uint64(self._batch_size) + share
            epochs, indices = np.divmod(positions, np.uint64(self._length))
            if self._seed is not None:
                indices = _shuffled(indices, epochs, np.uint64(self._length), self._seed)
            yield from indices.tolist()


def _shuffled(indices: Words, epochs: Words, length: np.uint64, seed: int) -> Words:
    """The swap-or-not shuffle of Hoang, Morris and Rogaway.

    Unlike a stored permutation, it takes no time or memory for a long dataset, whatever the step to start at,
    and does not depend on NumPy's version.
    """
    keys = _mixed(_mixed(np.full(1, seed % 2**64, np.uint64)) + epochs)
    for _ in range(_ROUNDS):
        keys = _mixed(keys)
        partners = (keys % length + length - indices) % length
        swaps = _mixed(keys ^ np.maximum(indices, partners)) >> np.uint64(63)
        indices = np.where(swaps, partners, indices)
    return indices


def _mixed(words: Words) -> Words:
    """SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
