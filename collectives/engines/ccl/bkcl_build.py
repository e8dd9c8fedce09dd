"""Compile bkcl_adapter.cpp against the site's own bkcl.h, and keep the result for later jobs.

Ranks on many hosts may share the cache and race to fill it. Locks are unreliable on network file systems,
so each compiles for itself and the first to finish publishes. A published file is whole and is never
overwritten, since another host may have it mapped.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from dlaunch.collectives.errors import CommunicationError

SOURCE = Path(__file__).with_name("bkcl_adapter.cpp")
INCLUDE_VARIABLE = "DLAUNCH_BKCL_INCLUDE"
SYSTEM_INCLUDES = ("/usr/local/xpu/include", "/usr/local/include", "/usr/include")
FLAGS = ("-shared", "-fPIC", "-O1", "-std=c++17", "-Wl,--no-undefined")
COMPILE_SECONDS = 120
INCLUDE_LINE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


def load_adapter(library: Path) -> ctypes.CDLL:
    """The adapter for `library`, which this process has already loaded."""
    header, folders = find_header(library)
    cache = private_cache()
    if cache is not None:
        # A cache that is full, read-only, mounted noexec or damaged costs a compilation, and no more.
        with contextlib.suppress(OSError):
            cached = cache / f"bkcl-{cache_key(header, folders, library)}.so"
            if not cached.exists():
                publish(compile_adapter(header, folders, library), cached)
            return ctypes.CDLL(str(cached))
    try:
        with tempfile.NamedTemporaryFile(prefix="dlaunch-bkcl-", suffix=".so") as file:
            file.write(compile_adapter(header, folders, library))
            file.flush()
            return ctypes.CDLL(file.name)
    except OSError as error:
        raise CommunicationError(
            f"cannot build and load the BKCL adapter: {error}; "
            "set TMPDIR to a writable folder from which programs may run"
        ) from None


def find_header(library: Path) -> tuple[Path, list[Path]]:
    """bkcl.h, and the folders in which to look for what it includes."""
    folders = [Path(name).absolute() for name in os.environ.get(INCLUDE_VARIABLE, "").split(":") if name]
    if not folders:
        roots = dict.fromkeys(root for path in (library, library.resolve()) for root in path.parents[:2])
        folders = [root / "include" for root in roots] + [Path(name) for name in SYSTEM_INCLUDES]
    for folder in folders:
        for header in (folder / "xpu/bkcl.h", folder / "bkcl.h"):
            if os.path.isfile(header):
                return header, [header.parent, *folders]
    raise CommunicationError(
        f"found {library} but no bkcl.h or xpu/bkcl.h in {', '.join(map(str, folders))}; "
        f"set {INCLUDE_VARIABLE} to the folder with the header that came with this library"
    )


def header_texts(header: Path, folders: Sequence[Path], seen: set[Path]) -> Iterator[bytes]:
    """The header and what it includes from `folders`, where the enums may really be."""
    seen.add(header.resolve())
    yield (text := header.read_bytes())
    for name in INCLUDE_LINE.findall(text):
        candidates = (folder / os.fsdecode(name) for folder in (header.parent, *folders))
        found = next(filter(os.path.isfile, candidates), None)
        if found is not None and found.resolve() not in seen:
            yield from header_texts(found, folders, seen)


def cache_key(header: Path, folders: Sequence[Path], library: Path) -> str:
    status = library.stat()  # its content runs to hundreds of megabytes
    identity = (str(library), status.st_size, status.st_mtime_ns, FLAGS, os.environ.get("CXX"))
    host = (platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((identity, host)).encode())
    for text in (SOURCE.read_bytes(), *header_texts(header, folders, set())):
        digest.update(hashlib.sha256(text).digest())
    return digest.hexdigest()[:32]


def private_cache() -> Path | None:
    """None if there is no such folder to be had. Code is never loaded from one that others can write to."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(base):
        return None
    folder = Path(base, "dlaunch")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o022 else None


def publish(content: bytes, target: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".partial-") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(file.name, target)


def find_compiler() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise CommunicationError(f"CXX is not a command: {error}") from None
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise CommunicationError(
        f"BKCL needs a C++ compiler on first use, and there is no {' or '.join(c[0] for c in candidates)}; "
        "install g++, or set CXX to a compiler"
    )


def compile_adapter(header: Path, folders: Sequence[Path], library: Path) -> bytes:
    with tempfile.TemporaryDirectory(prefix="dlaunch-bkcl-") as scratch:
        output = Path(scratch, "adapter.so")
        command = [*find_compiler(), *FLAGS, *(f"-I{folder}" for folder in folders), "-include", str(header)]
        command += [str(SOURCE), str(library), "-o", str(output)]
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=COMPILE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise CommunicationError(
                f"still running after {COMPILE_SECONDS} s: {shlex.join(command)}"
            ) from None
        if result.returncode:
            raise CommunicationError(
                f"cannot compile the BKCL adapter against {header} and {library}; check that they are of one "
                f"release, and that {INCLUDE_VARIABLE} also lists the XPU runtime's include folder\n"
                + "\n".join([shlex.join(command), *result.stderr.splitlines()[:20]])
            )
        return output.read_bytes()
