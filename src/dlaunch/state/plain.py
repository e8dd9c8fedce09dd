"""Scalars and containers as JSON.

JSON's own scalars and lists stand for themselves. Anything else is an object whose first key names its kind.
"""

from __future__ import annotations

import builtins
import collections
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from dlaunch.state.values import Node

NOT_A_SCALAR = object()
_EXACT = frozenset((type(None), bool, str))
_DICTS: dict[str, type] = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = (list, dict, int, float, str, bool, tuple)


def kind_of(node: Node) -> str:
    """One of scalar, list, tuple, dict, array, generator and object."""
    if not isinstance(node, dict):
        return "list" if isinstance(node, list) else "scalar"
    kind: str = next(iter(node))
    return "scalar" if kind in ("float", "int", "numpy") else kind


def encode_scalar(value: Any) -> Node:
    kind = type(value)
    if kind in _EXACT:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, np.generic):
        if isinstance(value, str):
            return str(value)
        if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16":
            return {"numpy": value.dtype.name, "bytes": np.asarray(value).tobytes().hex()}
    return NOT_A_SCALAR


def decode_scalar(node: Node) -> Any:
    if not isinstance(node, dict):
        return node
    if "numpy" in node:
        return np.frombuffer(bytes.fromhex(node["bytes"]), node["numpy"])[0]
    return int(node["int"], 16) if "int" in node else float(node["float"])


def encode_key(key: Any) -> Node:
    if isinstance(key, tuple):
        items = [encode_key(item) for item in key]
        return NOT_A_SCALAR if NOT_A_SCALAR in items else items
    return encode_scalar(key)


def decode_key(node: Node) -> Any:
    return tuple(map(decode_key, node)) if isinstance(node, list) else decode_scalar(node)


def dict_traits(value: dict[Any, Any]) -> dict[str, Node]:
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES:
        return {"default": value.default_factory.__name__}
    return next(({"class": name} for name, kind in _DICTS.items() if isinstance(value, kind)), {})


def new_dict(node: Node) -> Any:
    if node.get("default") in (factory.__name__ for factory in _FACTORIES):
        return collections.defaultdict(getattr(builtins, node["default"]))
    return _DICTS.get(node.get("class"), dict)()


def tuple_traits(value: tuple[Any, ...]) -> dict[str, Node]:
    return {"class": [type(value).__module__, type(value).__qualname__]} if hasattr(value, "_fields") else {}


def new_tuple(node: Node, items: Iterable[Any], like: object) -> Any:
    """A named tuple's class is the script's own, or is looked up among the modules that it has imported."""
    kind: Any = type(like) if isinstance(like, tuple) and len(like) == len(node["tuple"]) else tuple
    if "class" in node and not hasattr(kind, "_fields"):
        module, name = node["class"]
        kind = functools.reduce(lambda o, n: getattr(o, n, None), name.split("."), sys.modules.get(module))
        if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
            raise LookupError
    return kind._make(items) if hasattr(kind, "_fields") else kind(items)


def items_of(node: Node) -> list[tuple[Any, Node]]:
    """A container's keys or indices, with their nodes."""
    if kind_of(node) == "dict":
        return [(decode_key(key), item) for key, item in node["dict"]]
    return list(enumerate(node if isinstance(node, list) else node["tuple"]))
