"""The folder of records: `jobs/JOB_ID/NODE_ID.json`, and beside it `NODE_ID.secret` while the node runs.
A detached job's output is in the folder `NODE_ID.output`.

Each agent writes only its own files, so nodes need no lock and no run overwrites another. Times
are the files' own: hosts that share a home share no clock, but they do share the file server's.
"""

from __future__ import annotations

import contextlib
import errno
import os
import time
from collections.abc import Iterator

from dlaunch.launcher import codec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.record.entry import Entry, Secret

RECORD, SECRET, OUTPUT = ".json", ".secret", ".output"
_MISSED_WRITES = 4
_LARGEST_FILE = 32 << 20  # a launcher's entry has every rank of the job


@dataclass(frozen=True)
class EntryFile:
    """An entry as it was found."""

    entry: Entry
    stem: str  # its path, less the suffix
    written: float

    @property
    def began(self) -> float:
        return self.written - self.entry.elapsed

    def seems_alive(self, now: float) -> bool:
        if self.entry.exit_code is not None:
            return False
        if (alive := self.entry.process.is_alive()) is not None:
            return alive
        return now - self.written < _MISSED_WRITES * self.entry.period

    def secret(self) -> Secret | None:
        return read_secret(self.stem)


@dataclass(frozen=True)
class Run:
    nodes: list[EntryFile]  # the one that wrote last comes last

    @property
    def last(self) -> EntryFile:
        return self.nodes[-1]

    @property
    def job_id(self) -> str:
        return self.last.entry.job_id

    @property
    def name(self) -> str:
        """Tells it from other runs under its id."""
        return f"{self.job_id}/{min(self.nodes, key=lambda node: node.began).entry.view.id[:6]}"

    @property
    def store(self) -> str:
        """By an address that holds on other hosts too, if any node knows one."""
        return max(
            (node.entry for node in self.nodes), key=lambda e: (bool(e.store), not e.store_is_local)
        ).store

    @property
    def began(self) -> float:
        return min(node.began for node in self.nodes)

    def seems_alive(self, now: float) -> bool:
        # A node that was killed leaves a fresh entry behind; the others say how the job ended after that.
        ended = max((node.written for node in self.nodes if node.entry.exit_code is not None), default=0.0)
        return any(
            node.seems_alive(now) and (node.written > ended or node.entry.process.is_alive())
            for node in self.nodes
        )


def location() -> str:
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # the XDG specification says to ignore a relative path
        home = os.path.expanduser("~")
        if not os.path.isabs(home) or not os.path.isdir(home):
            raise FileNotFoundError(errno.ENOENT, "there is no home folder", home)
        state = os.path.join(home, ".local", "state")
    return os.path.join(state, "dlaunch", "jobs")


def clock(root: str) -> float:
    """The time by the clock that dates the files."""
    path = os.path.join(root, ".clock")
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600))
        os.utime(path)
        return os.stat(path).st_mtime
    except OSError:
        return time.time()


def make_folder(root: str, job_id: str) -> str:
    make_private(root)
    check_owner(root)
    if os.stat(root).st_mode & 0o077:
        os.chmod(root, 0o700)
    make_private(folder := os.path.join(root, job_id))
    return folder


def check_owner(root: str) -> None:
    """Whoever owns the folder could read our secrets, or have us dial an address of their choice."""
    if os.stat(root).st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", root)


def write(path: str, data: bytes) -> None:
    draft = f"{path}.draft"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def job_ids(root: str) -> list[str]:
    return [name for name in names(root) if not name.startswith(".")]


def read_runs(folder: str) -> list[Run]:
    """Oldest first. Nodes are of one run if one command started them, or if they met at the same store and
    their lives overlap."""
    runs: list[list[EntryFile]] = []
    by_launch: dict[str, list[EntryFile]] = {}
    by_store: dict[str, tuple[list[EntryFile], float]] = {}
    for node in sorted(_entries(folder), key=lambda node: node.began):
        entry = node.entry
        nodes, until = by_store.get(entry.store_identity, ([], 0.0))
        if (launch := entry.launch_id or entry.server_id) in by_launch:
            nodes = by_launch[launch]
        elif not nodes or node.began > until:
            runs.append(nodes := [])
        nodes.append(node)
        if launch:
            by_launch[launch] = nodes
        if entry.store:
            by_store[entry.store_identity] = nodes, max(until, node.written)
    return [Run(sorted(nodes, key=lambda node: node.written)) for nodes in runs]


def read_secret(stem: str) -> Secret | None:
    try:
        return Secret.decode(codec.read_file(stem + SECRET, _LARGEST_FILE))
    except (OSError, ValueError):
        return None


def _entries(folder: str) -> Iterator[EntryFile]:
    """A damaged file, or one from a later format, is passed over."""
    for name in names(folder):
        if name.endswith(RECORD):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError, ValueError):
                entry = Entry.decode(codec.read_file(path, _LARGEST_FILE))
                yield EntryFile(entry, path.removesuffix(RECORD), os.stat(path).st_mtime)


def make_private(folder: str) -> None:
    """`os.makedirs` gives its mode to the last folder only."""
    if not os.path.isdir(folder):
        make_private(os.path.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
