"""`dataclass`, with frozen classes that are quick to define.

The standard decorator compiles six methods for each, and the agent defines 150 before it starts a rank: that
was a quarter of its start. These classes share their methods, and are dataclasses in every other respect.
"""

from __future__ import annotations

import dataclasses
from dataclasses import MISSING, FrozenInstanceError, fields
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass"]


class _Constructor:
    """What a class's `__init__` takes."""

    def __init__(self, cls: type[Any]) -> None:
        declared = fields(cls)
        self.positional = [each.name for each in declared if not each.kw_only]
        self.defaults = {each.name: each.default for each in declared}
        self.without_default: list[Any] = [each for each in declared if each.default is MISSING]
        self.compared = [each.name for each in declared if each.compare]


def _init(self: Any, /, *given: Any, **named: Any) -> None:
    takes: _Constructor = self._constructor
    values = vars(self)
    values.update(takes.defaults, **named)
    values.update(zip(takes.positional, given, strict=False))
    is_repeated = named and not named.keys().isdisjoint(takes.positional[: len(given)])
    if is_repeated or len(given) > len(takes.positional) or len(values) > len(takes.defaults):
        raise TypeError(f"{type(self).__name__}() takes {', '.join(takes.defaults)}, each once")
    for each in takes.without_default:
        if values[each.name] is MISSING:
            if each.default_factory is MISSING:
                raise TypeError(f"{type(self).__name__}() is missing the argument {each.name!r}")
            values[each.name] = each.default_factory()


def _compared(self: Any) -> tuple[Any, ...]:
    return tuple(map(vars(self).get, self._constructor.compared))


def _eq(self: Any, other: Any) -> Any:
    return _compared(self) == _compared(other) if type(other) is type(self) else NotImplemented


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _refuse(self: Any, name: str, *_: object) -> None:
    raise FrozenInstanceError(f"cannot change the field {name!r}")


def _define(cls: Any, kw_only: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or one is made from the signature, slowly
    dataclasses.dataclass(cls, init=False, repr=False, eq=False, kw_only=kw_only)
    cls._constructor, cls.__init__, cls.__repr__ = _Constructor(cls), _init, _repr
    cls.__eq__, cls.__hash__ = _eq, lambda self: hash(_compared(self))
    cls.__setattr__ = cls.__delattr__ = _refuse
    return cls


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, *, kw_only=False, **options):
        if options == {"frozen": True}:
            return lambda cls: _define(cls, kw_only)
        return dataclasses.dataclass(cls, kw_only=kw_only, **options)
