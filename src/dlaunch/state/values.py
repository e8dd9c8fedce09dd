"""What a State needs from an array, a generator and an object with a state_dict, whatever the framework."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from dlaunch.collectives.arrays.buffer import HOST, DType
from dlaunch.collectives.reshard.boxes import Box, whole
from dlaunch.state.parts import Bits, to_json

Node = Any  # a value in the JSON tree of a commit
Read = Callable[[Box], Bits]  # gives that box of a committed array; the memory is not the caller's to keep
Defer = Callable[[Callable[[], object]], None]  # takes a change, to be made once the whole commit fits


class Scope(Enum):
    REPLICATED = "replicated"
    OWN = "own"
    INTERCHANGEABLE = "interchangeable"  # each rank keeps its own, but another rank's would do as well


@dataclass(frozen=True, eq=False)
class Sharding:
    """Which ranks hold which boxes of an array. Two boxes are equal or apart."""

    boxes: dict[int, list[Box]]
    rank: int  # of this process, as the framework counts
    shape: tuple[int, ...]
    is_partial: bool  # equal boxes are terms of a reduction, not copies
    traits: dict[str, Node] = field(default_factory=dict)  # for the framework to lay out another like it

    @property
    def own_boxes(self) -> list[Box]:
        return self.boxes.get(self.rank, [])

    @functools.cached_property
    def json(self) -> str:
        return to_json({"boxes": list(self.boxes.items()), "partial": self.is_partial, **self.traits})

    @functools.cached_property
    def copies(self) -> int:
        """How many ranks hold the whole array."""
        everything = [whole(self.shape)]
        return 0 if self.is_partial else sum(boxes == everything for boxes in self.boxes.values())


class Array:
    """Not an ABC, whose isinstance would be a large share of a commit's work."""

    library: str
    value: Any
    dtype: DType
    shape: tuple[int, ...]  # of the whole array
    device = HOST
    address = 0  # of its first element; 0 if it has no one place in memory
    sharding: Sharding | None = None

    @property
    def identity(self) -> Hashable:
        """Equal for arrays that are the same memory, such as tied weights."""
        return id(self.value)

    def traits(self) -> dict[str, Node]:
        """What the framework's `blank` needs, beside the dtype and the shape."""
        return {}

    def wait(self) -> None:
        """Until its device has finished computing it."""

    @abstractmethod
    def savers(self) -> Sequence[Callable[[Bits], None]]:
        """For each of this rank's boxes, a function that copies it out."""


class Target(Array):
    """An array that committed values can be put into."""

    @property
    def is_writable(self) -> bool:
        return True

    @abstractmethod
    def restore(self, read: Read, defer: Defer) -> Any:
        """The framework's array, which has the values once the deferred changes are made."""


class Examples(NamedTuple):
    """Where to learn the device and the sharding of an array that the script has not made yet."""

    like: Array | None  # the script's in its place, or the parameter that it is an optimizer's state for
    arrays: Sequence[Array]  # one of the script's for each device and sharding

    def device(self, library: str, committed: str) -> str:
        """The rank may have another device than the one that made the commit."""
        kind = committed.partition(":")[0]
        arrays = [self.like] if self.like else self.arrays
        devices = {a.device for a in arrays if a.library == library and a.device.partition(":")[0] == kind}
        return devices.pop() if len(devices) == 1 else committed


class Generator(NamedTuple):
    kind: str
    value: Any
    get: Callable[[], Any]  # a copy of its state, as a value that a State can hold
    set: Callable[[Any], object]


class Stateful:
    """An object with a state_dict. Subclasses know what the frameworks replicate."""

    is_optimizer = False  # its scope depends on the models', so they are looked at first

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def accepts(value: object) -> bool:
        loads = hasattr(value, "load_state_dict") or hasattr(value, "set_state_dict")
        return loads and hasattr(value, "state_dict") and not isinstance(value, type)

    def state_dict(self) -> Any:
        return self.value.state_dict()

    def load(self, state: Any) -> None:
        # Paddle's layers have both, but DataParallel's load_state_dict raises.
        (getattr(self.value, "set_state_dict", None) or self.value.load_state_dict)(state)

    def replicated_addresses(self, world_size: int, *, is_named: bool) -> Iterable[int]:
        """Of its parameters that are the same on all ranks. `is_named`: the script says that it is."""
        return ()

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        """Of what it holds, other than replicated parameters and sharded arrays."""
        return outer

    def parameters(self) -> dict[str, Array]:
        """By the path, in its state_dict, of the state that it keeps for each."""
        return {}

    def extras(self) -> Node:
        """What decides its next result but is not in its state_dict. Restored only in the same world size."""
        return None

    def load_extras(self, extras: Node) -> None:
        pass


class Schedule(Stateful):
    """A learning-rate scheduler or a gradient scaler: a few numbers that the ranks agree on."""

    def scope(self, outer: Scope, replicated: set[int]) -> Scope:
        return Scope.INTERCHANGEABLE


Wrapped = Array | Generator | Stateful
