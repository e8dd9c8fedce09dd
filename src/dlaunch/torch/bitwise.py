"""BAND, BOR and BXOR. No engine has them, so each rank gathers all values and combines them itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlaunch.collectives.arrays.buffer import BYTE, Buffer, address_of
from dlaunch.collectives.engines.engine import Engine

OPS: dict[str, np.ufunc] = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
_GATHERED_BYTES = 1 << 22  # at a time


def run(engine: Engine, step: Callable[..., None], *args: Any) -> None:
    """`step` is any of the reductions."""
    step(_Reductions(engine), *args)


class _Reductions:
    """Those of an engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.rank = engine, engine.rank

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        _bytes(recv)[:] = self._combined(send, op)

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        combined = self._combined(send, op)
        if recv is not None:
            _bytes(recv)[:] = combined

    def reduce_scatter(self, send: Buffer, recv: Buffer, op: str, counts: Sequence[int]) -> None:
        start = sum(counts[: self.rank]) * send.dtype.itemsize
        _bytes(recv)[:] = self._combined(send, op)[start : start + recv.nbytes]

    def _combined(self, send: Buffer, op: str) -> NDArray[np.uint8]:
        values, size = _bytes(send).copy(), self._engine.size
        step = _GATHERED_BYTES // size
        for start in range(0, values.size, step):
            piece = values[start : start + step]
            rows = np.empty((size, piece.size), np.uint8)
            self._engine.all_gather(_buffer(piece), _buffer(rows), [piece.size] * size)
            OPS[op].reduce(rows, out=piece)
        return values


def _bytes(buffer: Buffer) -> NDArray[np.uint8]:
    return buffer.view().view(np.uint8)


def _buffer(values: NDArray[np.uint8]) -> Buffer:
    return Buffer(address_of(values), values.size, BYTE, values)
