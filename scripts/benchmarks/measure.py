"""What the benchmarks share: timing a command, interleaved repeats, and Markdown tables."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

COMMAND_SECONDS = 300
JOBS = Path(__file__).with_name("jobs")


class Sample(NamedTuple):
    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Sample:
        return cls(statistics.median(values), min(values), max(values))

    def milliseconds(self) -> str:
        return f"{self.median * 1e3:,.0f} ms ({self.least * 1e3:,.0f} to {self.most * 1e3:,.0f})"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def program(name: str) -> str:
    """A program of this environment, so that it and its peers run on the same packages."""
    path = Path(sys.executable).with_name(name)
    if not path.exists():
        sys.exit(f"{path} is missing; run scripts/test --all once, then use .venv/bin/python")
    return str(path)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def user_environment() -> dict[str, str]:
    """Ours, less what would change a measured command. Without cached bytecode, every start compiles."""
    unwanted = ("PYTHONDONTWRITEBYTECODE", "DLAUNCH_", "PET_")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}


def output_of(command: Sequence[str]) -> str:
    """Both streams of a command that must succeed."""
    with subprocess.Popen(
        command,
        env=user_environment(),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=COMMAND_SECONDS)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # not kill: a launcher must get to stop its ranks
            sys.exit(f"{shlex.join(command)} was still running after {COMMAND_SECONDS}s")
    if process.returncode != 0:
        sys.exit(f"{shlex.join(command)} exited with {process.returncode}:\n{output}")
    return output


def records_of(command: Sequence[str], tag: str, count: int | None = None) -> list[Any]:
    """The JSON that the command's ranks print after `tag`: `count` lines of it, or at least one."""
    output = output_of(command)
    found = re.findall(rf"\b{tag} ([\[{{].*)", output)
    if not found or count not in (None, len(found)):
        sys.exit(f"{shlex.join(command)} printed {len(found)} lines of {tag!r}:\n{output}")
    return [json.loads(text) for text in found]


def time_command(command: Sequence[str], expect: str = "", count: int = 1) -> float:
    """Seconds from start to exit. The command must succeed, and print `expect` exactly `count` times."""
    start = time.perf_counter()
    output = output_of(command)
    seconds = time.perf_counter() - start
    if expect and output.count(expect) != count:
        sys.exit(f"{shlex.join(command)} did not print {expect!r} {count} times:\n{output}")
    return seconds


def interleave(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Sample]:
    return {name: Sample.of(got) for name, got in in_turns(contenders, repeats).items()}


def in_turns(contenders: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Measure each in turn, in a rotating order, so that drift hits all alike. Round 0 only warms up."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(repeats + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            result = contenders[name]()
            if turn:
                results[name].append(result)
    return results


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))


def processor() -> str:
    """A virtual machine may hide the model, so its generation and widest vectors are named too."""
    info = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in info or "flags" not in info:
        return platform.machine()
    flags = info["flags"].split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "SSE"
    return f"{info['model name']} (family {info['cpu family']}, model {info['model']}, {vectors})"


def machine(*packages: str) -> str:
    installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
    versions = "".join(f", {name} {installed[name]}" for name in packages if name in installed)
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {processor()}, Python {platform.python_version()}{versions}"
