"""Replaces a member of a library's module or class, for those that count and time its calls."""

from __future__ import annotations

import ctypes
import gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Outermost:
    """A wrapper that stays in place: whatever would replace it goes inside it."""

    def __init__(self, plain: Any) -> None:
        self.__wrapped__ = plain


def replace(owner: Any, name: str, value: Any) -> None:
    stored = vars(owner).get(name)
    if isinstance(stored, Outermost) and value is not stored.__wrapped__:
        stored.__wrapped__ = value
        return
    try:
        setattr(owner, name, value)
    except TypeError:  # mpi4py's types are closed to Python. This is how C code changes one.
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))(owner)
