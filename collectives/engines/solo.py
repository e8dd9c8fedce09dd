"""The engine of a group of one, which needs no library."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping

from dlaunch.collectives.arrays.buffer import Buffer
from dlaunch.collectives.engines.engine import Engine


def copy_on_host(send: Buffer | None, recv: Buffer | None) -> None:
    if send is not None and recv is not None and send.count and send.address != recv.address:
        ctypes.memmove(recv.address, send.address, send.nbytes)


class SoloEngine(Engine):
    name = "mpi"  # what the same script gets on more ranks
    rank = 0
    size = 1

    def __init__(self, copy: Callable[[Buffer | None, Buffer | None], None] = copy_on_host) -> None:
        self._copy = copy

    def barrier(self) -> None:
        pass

    def all_reduce(self, send: Buffer, recv: Buffer, op: str) -> None:
        self._copy(send, recv)

    def reduce(self, send: Buffer, recv: Buffer | None, op: str, root: int) -> None:
        self._copy(send, recv)

    def broadcast(self, send: Buffer | None, recv: Buffer, root: int) -> None:
        self._copy(send, recv)

    def exchange(self, sends: Mapping[int, Buffer], recvs: Mapping[int, Buffer]) -> None:
        self._copy(sends.get(0), recvs.get(0))

    def send(self, buffer: Buffer, peer: int) -> None:
        raise AssertionError("a group of one has no peer")

    def recv(self, buffer: Buffer, peer: int) -> None:
        raise AssertionError("a group of one has no peer")

    def close(self) -> None:
        pass
