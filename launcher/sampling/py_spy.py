"""Samples a rank that offers no memory, such as a shell script around Python. It needs ptrace rights."""

from __future__ import annotations

import contextlib
import json
import math
import re
import subprocess
import tempfile
from collections import Counter
from typing import Any

from dlaunch.launcher.failure import frames
from dlaunch.launcher.sampling.cpython import RawStack
from dlaunch.launcher.sampling.tally import THREADS, Tally, as_raw

_RATE = 100
_PATIENCE = 4.0
_MOST_DUMPED = 20


def sample(pid: int, seconds: float, tally: Tally) -> bool:
    """False if it finds no Python that it may read. It takes whole seconds."""
    if (program := frames.py_spy_program()) is None:
        return False
    whole = max(1, math.ceil(seconds))
    flags = ["--nonblocking", "--idle", "--subprocesses", "--full-filenames", "--format=speedscope"]
    try:
        with tempfile.NamedTemporaryFile(prefix="dlaunch-profile-") as file:
            terms = [f"--pid={pid}", f"--duration={whole}", f"--rate={_RATE}", f"--output={file.name}"]
            subprocess.run(
                [program, "record", *flags, *terms],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=whole + _PATIENCE,
            )
            _add(json.load(file), tally)
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return False
    tally.seconds = whole if tally.rounds else 0
    return tally.rounds > 0


def children(pid: int) -> dict[int, RawStack]:
    """The stacks of the Python processes of this family, but for the outermost."""
    import psutil

    family = []
    with contextlib.suppress(psutil.Error):
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    stacks = map(frames.from_py_spy, family[:_MOST_DUMPED] if len(family) > 1 else ())
    return {place: as_raw(stack) for place, stack in enumerate(filter(None, stacks)) if place}


def _add(recorded: Any, tally: Tally) -> None:
    # Frames without a file name the processes, by their command lines. Methods come with their class.
    known = [(f["file"], f["line"] or 0, f["name"].rpartition(".")[2]) for f in recorded["shared"]["frames"]]
    threads = []
    for thread in recorded["profiles"]:
        if thread["samples"] and (ids := re.match(r"Process (\d+) Thread (\w+)", thread["name"])):
            ancestors = sum(not known[index][0] for index in thread["samples"][0])
            is_main = ids[1] == ids[2] or thread["name"].endswith('"MainThread"')
            threads.append(((ancestors, int(ids[1])), is_main, thread["samples"]))
    processes = sorted({process for process, _, _ in threads})  # the outermost Python is the rank
    for process, is_main, samples in threads:
        place = processes.index(process)
        if is_main or place == 0:
            tally.rounds = max(tally.rounds, len(samples))
            for indices, count in Counter(map(tuple, samples)).items():
                stack = tuple(known[index] for index in reversed(indices) if known[index][0])
                tally.add(place if is_main else THREADS, stack, count)
