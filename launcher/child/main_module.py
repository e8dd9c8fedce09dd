"""Makes `__main__` and the arguments the script's, before anything can keep a reference to ours."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader

_replaced: list[object] = []  # boot.py is still running in it
_flags: list[str] = []  # the interpreter's


def set_arguments(program: list[str]) -> None:
    sys.orig_argv[1:] = [*_flags, *program]
    sys.argv[:] = ["-m", *program[2:]] if program[0] == "-m" else program


def install(program: list[str]) -> None:
    """For [script, *args] or ["-m", module, *args]."""
    flags = sys.orig_argv[1 : -len(sys.argv)]  # a wrapper's, and the fork server's -S
    _flags[:] = [flag for flag in flags if flag != "-S"]
    set_arguments(program)
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = type(sys)("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing unpickles its workers' classes from there
        sys.modules["__mp_main__"] = main
    main.__dict__["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    if program[0] != "-m":
        path = os.path.join(os.getcwd(), program[0])
        main.__dict__.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
