"""NumPy's arrays and generators, and Python's generators."""

from __future__ import annotations

import random
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from dlaunch.state.frameworks.dense import Dense, in_order, is_subclass
from dlaunch.state.parts import Bits
from dlaunch.state.values import Examples, Generator, Node, Target, Wrapped


class NumPyArray(Dense):
    library = "numpy"

    def _strides(self) -> Sequence[int]:
        return tuple(self._plain.strides)

    def _save(self, target: Bits) -> None:
        np.copyto(target.view(self.dtype.name), self._plain)

    def _load(self, source: Bits) -> None:
        np.copyto(self._plain, source.view(self.dtype.name))


def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    if issubclass(kind, np.ndarray):
        return NumPyArray
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return _python_generator
    if is_subclass(kind, "numpy.random", "Generator"):
        return _generator
    return _random_state if is_subclass(kind, "numpy.random", "RandomState") else None


def blank(node: Node, examples: Examples) -> Target:
    shape, axes = in_order(node, node["shape"])
    return NumPyArray(np.empty(shape, node["dtype"]).transpose(axes))


def global_generators(committed: Collection[str] = ()) -> dict[str, Generator]:
    generators = {"python": _python_generator(random)}
    if "numpy.random" in sys.modules or "numpy" in committed:  # NumPy imports it on first use
        generators["numpy"] = _random_state(np.random)
    return generators


def new_generator(kind: str) -> Generator:
    match kind.split("."):
        case ["numpy", "RandomState"]:
            return _random_state(np.random.RandomState())
        case ["numpy", "Generator", algorithm]:
            return _generator(np.random.Generator(getattr(np.random, algorithm)()))
    return _python_generator(random.Random())


def _python_generator(value: Any) -> Generator:
    def get() -> Any:
        version, words, gauss = value.getstate()
        packed = struct.pack(f"{len(words)}I", *words)  # many times as fast as NumPy's conversion
        return {"version": version, "words": np.frombuffer(packed, np.uint32), "gauss": gauss}

    def set_(state: Any) -> None:
        value.setstate((state["version"], tuple(state["words"].tolist()), state["gauss"]))

    return Generator("random.Random", value, get, set_)


def _generator(value: Any) -> Generator:
    bits = value.bit_generator
    kind = f"numpy.Generator.{type(bits).__name__}"
    return Generator(kind, value, lambda: bits.state, lambda state: setattr(bits, "state", state))


def _random_state(value: Any) -> Generator:
    return Generator("numpy.RandomState", value, lambda: value.get_state(legacy=False), value.set_state)
