"""Reads stacks, from the rank's probe, faulthandler or py-spy, and tells what a rank is doing in them."""

from __future__ import annotations

import json
import linecache
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence

from dlaunch import collectives, launcher
from dlaunch.launcher import formatting
from dlaunch.launcher.failure.views import Frame

_RUNNERS = tuple(os.path.join(launcher.__path__[0], folder, "") for folder in ("child", "api"))
_LIBRARY = re.compile(
    rf"-packages/|/lib/python3[.\d]*/|^<frozen |^{re.escape(os.path.dirname(collectives.__file__))}/"
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_DEBUGGER_PROMPTS = ("interaction", "cmdloop", "do_wait_suspend")
_MPI_CALL = re.compile(
    r"\.(barrier|bcast|allreduce|reduce|reduce_scatter(?:_block)?|(?:all)?gatherv?|scatterv?|alltoall[vw]?"
    r"|(?:ex)?scan|s?send|recv|sendrecv|m?probe|wait(?:all|any|some)?|split(?:_type)?|dup|fence)\s*\(",
    re.IGNORECASE,
)
_MPI_START = re.compile(r"from mpi4py(\.MPI)? import|import mpi4py\.MPI|MPI\.Init")
_COLLECTIVE_MODULE = re.compile(
    r"/(torch/distributed/(distributed_c10d|rendezvous|_functional_collectives)\.py"
    r"|paddle/distributed/(communication/|parallel\.py|collective\.py)"
    r"|jax/(_src/distributed|experimental/multihost_utils)\.py)"
)
# A device runs collectives in the background, so the rank waits wherever it next needs a result.
_DEVICE_SYNC = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(|\bfloat\(")
_PY_SPY_PATIENCE = 3.0


def build(innermost_first: Iterable[Sequence[str | int]]) -> list[Frame]:
    frames = []
    for file, line, function in innermost_first:
        if str(file).startswith(_RUNNERS):
            break
        text = linecache.getline(str(file), int(line)).strip()[:160]
        frames.append(Frame(str(file), int(line), str(function), text, bool(_LIBRARY.search(str(file)))))
    return [frame for frame in reversed(frames) if not frame.file.startswith("<frozen ")]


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


def from_py_spy(pid: int) -> list[Frame]:
    """Reads the process from outside. Empty where ptrace is denied, or the process is no Python."""
    import subprocess

    program = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")
    if program is None:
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


def at_debugger(stack: Sequence[Frame]) -> bool:
    return any(
        frame.function in _DEBUGGER_PROMPTS and re.search(r"pdb|pydevd|debugger", frame.file)
        for frame in stack
    )


def collective_in(stack: Sequence[Frame], *, mpi: bool, torch: bool, on_device: bool) -> str:
    """The collective that this stack is in, by its frames. The flags say which libraries are in use."""
    if not stack:
        return ""
    inner = stack[-1]
    if _MPI_START.search(inner.text) or inner.file.endswith("/mpi4py/_mpiabi.py"):
        return "MPI_Init"
    if inner.file.endswith("/commits/client.py") and any(frame.function == "begin" for frame in stack):
        return "a commit"
    if _COLLECTIVE_MODULE.search(inner.file):
        return next(frame.function for frame in stack if _COLLECTIVE_MODULE.search(frame.file))
    if torch and inner.function == "_engine_run_backward":
        return "the gradient all-reduce of backward"
    if torch and inner.is_library and re.search(r"/torch/(nn/parallel|distributed)/", inner.file):
        return inner.function
    call = _MPI_CALL.search(inner.text)
    if call and not inner.is_library and (mpi or (torch and call[1] == "wait")):
        return call[1]
    if on_device and _DEVICE_SYNC.search(inner.text):
        return "a collective on the device"
    return ""


def place(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code."""
    return next((frame for frame in reversed(stack) if not frame.is_library), stack[-1] if stack else None)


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
