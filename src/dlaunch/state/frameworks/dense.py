"""Arrays that lie whole in this process, and sharded arrays of which it holds one such piece."""

from __future__ import annotations

import ctypes
import sys
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dlaunch.collectives.arrays.buffer import HOST, address_of
from dlaunch.collectives.arrays.library import ArrayLibrary, library_named
from dlaunch.collectives.reshard.boxes import whole
from dlaunch.state.host_memory import copy_out
from dlaunch.state.parts import Bits
from dlaunch.state.values import Defer, Node, Read, Sharding, Target


class Dense(Target):
    def __init__(self, value: Any) -> None:
        self.value = value
        library, plain = self._library, self._plain
        self.dtype, self.shape = library.dtype(plain), tuple(plain.shape)
        self.device, self.address = library.device(plain), library.address(plain)
        self._is_packed = library.is_packed(plain)

    @property
    def _library(self) -> ArrayLibrary:
        return library_named(self.library)

    @property
    def _plain(self) -> Any:
        return self._library.plain(self.value)

    @property
    def is_writable(self) -> bool:
        return self._library.is_writable(self._plain)

    @property
    def identity(self) -> Hashable:
        if not self.address or not self._is_packed:
            return id(self.value)
        return self.address, self.device, self.dtype.name, self.shape

    def traits(self) -> dict[str, Node]:
        traits: dict[str, Node] = {} if self.device == HOST else {"device": self.device}
        if not self._is_packed and (strides := self._strides()):
            # Kernels round differently in another memory order, and fused optimizers insist on it.
            traits["order"] = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
        return traits

    def savers(self) -> Sequence[Callable[[Bits], None]]:
        return (self.save,)

    def save(self, target: Bits) -> None:
        if self._is_packed and self.device == HOST:
            copy_out(address_of(target), self.address, target.nbytes)
        else:
            self._save(target)

    def restore(self, read: Read, defer: Defer) -> Any:
        source = read(whole(self.shape))
        defer(lambda: self.load(source))
        return self.value

    def load(self, source: Bits) -> None:
        if not source.size:
            return
        if not source.flags.c_contiguous:
            source = source.copy()
        if self._is_packed and self.device == HOST:
            ctypes.memmove(self.address, address_of(source), source.nbytes)
            self._library.mark_written(self._plain)
        else:
            self._load(source)

    def _strides(self) -> Sequence[int]:
        return ()

    @abstractmethod
    def _save(self, target: Bits) -> None:
        """For an array that is strided, or on a device."""

    @abstractmethod
    def _load(self, source: Bits) -> None: ...


class Sharded(Target):
    def __init__(self, value: Any, sharding: Sharding, piece: Dense | None) -> None:
        """A rank outside the array's mesh has no piece."""
        self.value, self.sharding, self.shape = value, sharding, sharding.shape
        self._piece, self._boxes = piece, sharding.own_boxes
        if piece:
            self.device = piece.device

    @property
    def identity(self) -> Hashable:
        # Not the piece's address: ranks must agree on which arrays are one, and a piece may be empty.
        return id(self.value)

    def traits(self) -> dict[str, Node]:
        return self._piece.traits() if self._piece else {}

    def wait(self) -> None:
        if self._piece:
            self._piece.wait()

    def savers(self) -> Sequence[Callable[[Bits], None]]:
        return self._piece.savers() if self._piece else ()

    def restore(self, read: Read, defer: Defer) -> Any:
        if self._piece:
            self._piece.restore(lambda _: read(self._boxes[0]), defer)
        return self.value


def in_order(node: Node, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """The shape to allocate, and the permutation of it that has the committed array's memory order."""
    order = node.get("order", range(len(shape)))
    return [shape[axis] for axis in order], sorted(range(len(shape)), key=order.__getitem__)


def is_subclass(kind: type, module: str, name: str) -> bool:
    """Without importing the module, which must have been imported if there is such a value."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))
