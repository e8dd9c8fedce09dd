"""Reads stacks, from the rank's probe, faulthandler or py-spy, and tells what a rank is doing in them."""

from __future__ import annotations

import contextlib
import itertools
import json
import linecache
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterable, Sequence

from dlaunch import collectives, launcher, store
from dlaunch.launcher import formatting
from dlaunch.launcher.failure.views import Frame

_HOOKS = os.path.join(launcher.__path__[0], "child", "")
_RUNNERS = (f"{_HOOKS}runner.py", os.path.join(launcher.__path__[0], "api", ""))
_OWN_FOLDERS = [package.__path__[0] for package in (sys.modules["dlaunch"], collectives, launcher, store)]
_OURS = "|".join(f"^{re.escape(folder)}/" for folder in _OWN_FOLDERS)
_BENEATH = re.compile(rf"{_OURS}|/lib/python3[.\d]*/(?!.*-packages/)")
_LIBRARY = re.compile(rf"-packages/|/lib/python3[.\d]*/|^<frozen |{_OURS}")
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_DEBUGGER_PROMPTS = ("interaction", "cmdloop", "do_wait_suspend")
_COLLECTIVE_MODULE = re.compile(
    r"/(torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py"
    r"|paddle/distributed/(communication/|parallel\.py|collective\.py)"
    r"|jax/(_src/distributed|experimental/multihost_utils)\.py)"
)
_MPI_IMPORT = re.compile(r"\b(from mpi4py(\.MPI)? import|import .*\bmpi4py\.MPI)\b")
_PY_SPY_PATIENCE = 3.0
_SOURCE_PATIENCE = 1.0

_late_readers: list[threading.Thread] = []


def _source_line(file: str, number: int) -> str:
    """The file may be on the dead mount that the ranks hang on. The agent must not hang there too."""
    _late_readers[:] = filter(threading.Thread.is_alive, _late_readers)
    if file not in linecache.cache and not file.startswith("<") and not _late_readers:
        reader = threading.Thread(target=linecache.getlines, args=(file,), daemon=True)
        with contextlib.suppress(RuntimeError):  # at the limit of threads
            reader.start()
            reader.join(_SOURCE_PATIENCE)
            _late_readers.extend(filter(threading.Thread.is_alive, [reader]))
    return linecache.getline(file, number) if file in linecache.cache else ""


def build(innermost_first: Iterable[Sequence[str | int]]) -> list[Frame]:
    frames = []
    for file, line, function in innermost_first:
        if str(file).startswith(_RUNNERS):
            break
        text = _source_line(str(file), int(line)).strip()[:160]
        frames.append(Frame(str(file), int(line), str(function), text, bool(_LIBRARY.search(str(file)))))
    return [frame for frame in reversed(frames) if not frame.file.startswith(("<frozen ", _HOOKS))]


def from_dump(dump: str, *, crashed: bool = False) -> list[Frame]:
    """The main thread's stack, which faulthandler writes last; or that of the thread that crashed."""
    threads = [
        part
        for part in re.split(r"^(?=(?:Current thread|Thread|Stack) )", dump, flags=re.M)
        if "File" in part
    ]
    current = [part for part in threads if crashed and part.startswith("Current")]
    found = _DUMPED_FRAME.findall((current or threads or [""])[-1])
    return build((file, line if line.isdigit() else 0, function) for file, line, function in found)


def py_spy_program() -> str | None:
    return shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")


def from_py_spy(pid: int) -> list[Frame]:
    """Reads the process from outside. Empty where ptrace is denied, or the process is no Python."""
    import subprocess

    if (program := py_spy_program()) is None:
        return []
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        output = subprocess.run(
            command, capture_output=True, timeout=_PY_SPY_PATIENCE, stdin=subprocess.DEVNULL
        )
        main = json.loads(output.stdout)[-1]
        return build((frame["filename"], frame["line"], frame["name"]) for frame in main["frames"])
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return []


def is_ours(frame: Frame) -> bool:
    return re.match(_OURS, frame.file) is not None


def is_our_thread(stack: Sequence[Frame]) -> bool:
    """Did dlaunch start it, and not the script or a library?"""
    target = next((frame for frame in stack if not frame.file.endswith("/threading.py")), None)
    return target is not None and is_ours(target)


def at_debugger(stack: Sequence[Frame]) -> bool:
    return any(
        frame.function in _DEBUGGER_PROMPTS and re.search(r"pdb|pydevd|debugger", frame.file)
        for frame in stack
    )


def imports_mpi(stack: Sequence[Frame]) -> bool:
    """That calls MPI_Init with the GIL held."""
    return bool(stack and _MPI_IMPORT.search(stack[-1].text))


def collective_in(stack: Sequence[Frame]) -> str:
    """The collective that a library's frames in this stack show. child/probe/waits.py finds others."""
    if stack and stack[-1].file.endswith("/commits/client.py"):
        return "a commit" if any(frame.function == "begin" for frame in stack) else ""
    # Not the standard library's, nor those of dlaunch's store and back end beneath torch.
    telling = [frame for frame in stack if not _BENEATH.search(frame.file)]
    if not telling or not _COLLECTIVE_MODULE.search(telling[-1].file):
        return ""
    outer = reversed(list(itertools.takewhile(lambda frame: frame.is_library, reversed(telling))))
    return next((frame.function for frame in outer if _COLLECTIVE_MODULE.search(frame.file)), "")


def place(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code."""
    return next((frame for frame in reversed(stack) if not frame.is_library), stack[-1] if stack else None)


def up_to_our_call(stack: Sequence[Frame]) -> Sequence[Frame]:
    """Without dlaunch's frames beneath the user's own code, and all that they call."""
    own = max((at for at, frame in enumerate(stack) if not frame.is_library), default=0)
    return stack[: next((at for at in range(own + 1, len(stack)) if is_ours(stack[at])), None)]


def render(stack: Sequence[Frame], limit: int | None = None) -> list[str]:
    """As a traceback. Within `limit` frames, the user's own are kept before the libraries'."""
    wanted = sorted(range(len(stack)), key=lambda at: (stack[at].is_library and at != len(stack) - 1, -at))
    lines, previous = [], -1
    for at in sorted(wanted[:limit]):
        frame = stack[at]
        lines += ["..."] if at > previous + 1 else []
        lines.append(f'File "{frame.file}", line {frame.line}, in {frame.function}')
        lines += [f"  {frame.text}"] if frame.text else []
        previous = at
    return [formatting.printable(line) for line in lines]
