"""What a rank sends back: its result, or its exception."""

from __future__ import annotations

import builtins
import contextlib
import io
import pickle
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import cloudpickle

from dlaunch.launcher.frozen import dataclass


def dump(value: object, file: BinaryIO, classes: Sequence[type]) -> None:
    """`classes` are the rank's copies of those that came with the call."""
    _Pickler(file, classes).dump(value)


def load(file: BinaryIO, classes: Sequence[type]) -> Any:
    """`classes` are the caller's originals."""
    return _Unpickler(file, classes).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, classes: Sequence[type]) -> None:
        super().__init__(file)
        self._indices = {id(kind): index for index, kind in enumerate(classes)}

    def reducer_override(self, obj: object) -> Any:
        # A class that came back by value would overwrite the original's methods with copies.
        if id(obj) in self._indices:
            return _callers_class, (self._indices[id(obj)],)
        is_exception = isinstance(obj, type) and issubclass(obj, BaseException)
        # pytest's outcomes claim to be built in, so no import finds them.
        if is_exception and obj.__module__ == "builtins" and obj not in vars(builtins).values():
            return exception_type, (obj.__qualname__,)  # type: ignore[attr-defined]
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, classes: Sequence[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _callers_class.__name__):
            return self._classes.__getitem__
        return super().find_class(module, name)


def _callers_class(index: int) -> type:
    raise pickle.UnpicklingError(f"only the caller knows its class {index}")


def exception_type(name: str) -> type[BaseException]:
    """The one class of this process that a traceback would show under this name."""
    found, waiting = set(), [BaseException]
    while waiting:
        kind = waiting.pop()
        waiting += type.__subclasses__(kind)
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        if module + kind.__qualname__ == name:
            found.add(kind)
    if len(found) != 1:
        raise LookupError(f"{len(found)} exception classes are called {name}")
    return found.pop()


def without_init(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    """pickle calls `__init__` with `args`, which few classes with an `__init__` of their own expect."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


@dataclass(frozen=True)
class PackedError:
    traceback: str
    text: str
    whole: bytes  # as the exception pickles itself; empty if it cannot
    parts: bytes  # for without_init()

    @classmethod
    def of(cls, error: BaseException, classes: Sequence[type]) -> PackedError:
        def packed(value: object) -> bytes:
            with contextlib.suppress(Exception):
                dump(value, file := io.BytesIO(), classes)
                return file.getvalue()
            return b""

        text = _text(error)
        args = error.args if packed(error.args) else (text,)
        state = {name: value for name, value in vars(error).items() if packed(value)}
        trace = "".join(traceback.format_exception(error))
        return cls(trace, text, packed(error), packed((type(error), args, state)))

    def rebuild(self, classes: Sequence[type]) -> BaseException | None:
        """The first version that reads as the original did, else any."""
        versions = list(self._versions(classes))
        faithful = [error for error in versions if _text(error) == self.text]
        return next(iter(faithful + versions), None)

    def _versions(self, classes: Sequence[type]) -> Iterator[BaseException]:
        with contextlib.suppress(Exception):
            if isinstance(whole := load(io.BytesIO(self.whole), classes), BaseException):
                yield whole
        with contextlib.suppress(Exception):
            yield without_init(*load(io.BytesIO(self.parts), classes))


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""
