"""Paddle-style flags, read here and nowhere else: from `set_flags`, else the environment."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from dlaunch.collectives.errors import UsageError

UNIFIED_COMM = "FLAGS_dynamic_static_unified_comm"

_DEFAULTS = {UNIFIED_COMM: True}
_WORDS = {"1": True, "true": True, "0": False, "false": False}

_overrides: dict[str, bool] = {}


def get_flags(names: str | Iterable[str]) -> dict[str, bool]:
    """The value of one flag, or of several, as `{name: value}`."""
    listed = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return {_known(name): _current(name) for name in listed}


def set_flags(flags: Mapping[str, bool | int | str]) -> None:
    """Set flags for this process, over the environment. If one is refused, none changes."""
    if not isinstance(flags, Mapping):
        raise UsageError(f"set_flags takes a dict such as {{{UNIFIED_COMM!r}: False}}, not {flags!r}")
    _overrides.update({_known(name): parse(name, value) for name, value in flags.items()})


def unified_comm() -> bool:
    return _current(UNIFIED_COMM)


def _known(name: object) -> str:
    if not isinstance(name, str) or name not in _DEFAULTS:
        raise UsageError(f"unknown flag {name!r}; dlaunch knows {', '.join(_DEFAULTS)}")
    return name


def _current(name: str) -> bool:
    if name in _overrides:
        return _overrides[name]
    return parse(name, os.environ.get(name, _DEFAULTS[name]))


def parse(name: str, value: object) -> bool:
    try:
        return _WORDS[str(value).lower()]
    except KeyError:
        raise UsageError(f"{name} must be 1, 0, true or false, not {value!r}") from None
