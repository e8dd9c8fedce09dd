"""Dataclasses to JSON values and back, checked against their annotations. Never pickle."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import stat
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]


def dumps(value: Any) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":")).encode()


def loads(kind: type[T], data: bytes) -> T:
    return build(kind, parse(data))


def parse(data: bytes | str, **hooks: Any) -> Any:
    """Raises nothing but ValueError, whatever `data` holds."""
    try:
        return json.loads(data, **hooks)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def read_file(path: str, limit: int) -> bytes:
    """One that we stored. Raises ValueError for a pipe, a device or over `limit` bytes in its place."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or found.st_size > limit:
            raise ValueError(f"{path} is not a regular file of at most {limit} bytes")
        return file.read()


def build(kind: type[T], value: Any) -> T:
    """Raises ValueError when `value` does not have the shape of `kind`. Unknown fields are passed over."""
    try:
        return typing.cast(T, _reader(typing.cast(Any, kind))(value))
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None


@functools.cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {name: _reader(hint) for name, hint in hints.items()}
        plain = {name: _plain(hint) for name, hint in hints.items()}
        make = typing.cast(Callable[..., Any], kind)
        return lambda value: make(
            **{k: v if type(v) in plain[k] else fields[k](v) for k, v in value.items() if k in fields}
        )
    if origin in (typing.Union, types.UnionType):
        present = _reader(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is list:
        item, as_is = _reader(arguments[0]), _plain(arguments[0])
        return lambda value: [v if type(v) in as_is else item(v) for v in _checked(value, list)]
    if origin is tuple and arguments[-1] is ...:
        item = _reader(arguments[0])
        return lambda value: tuple(map(item, _checked(value, list)))
    if origin is tuple:
        items = [_reader(argument) for argument in arguments]
        return lambda value: tuple(read(v) for read, v in zip(items, _checked(value, list), strict=True))
    if origin is dict:
        item, as_is = _reader(arguments[1]), _plain(arguments[1])
        return lambda value: {k: v if type(v) in as_is else item(v) for k, v in value.items()}
    if origin is typing.Literal:
        return lambda value: arguments[arguments.index(value)]
    accepted = (int, float) if kind is float else kind
    return lambda value: value if type(value) is kind else _checked(value, accepted)


def _plain(kind: Any) -> frozenset[type]:
    """The types of values that are of that kind as they are. Most are, and a call for each would add up."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    kinds = (typing.get_args(kind)[0], types.NoneType) if is_union else (kind,)
    return frozenset(each for each in (str, int, float, bool, types.NoneType) if each in kinds)


def _checked(value: Any, accepted: Any) -> Any:
    if not isinstance(value, accepted):
        raise TypeError(f"{value!r} is no {accepted}")
    return value
