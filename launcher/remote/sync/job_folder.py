"""The folder that a job runs in on a host. Nodes that share a home share it, and the last to leave clears it.

    ROOT/PROJECT/JOB/                     the snapshot, and whatever the job writes to relative paths
    ROOT/.dlaunch-sync/PROJECT/files/     the cache
                               jobs/JOB/  which snapshots the folder holds, and which nodes use it
                               lock       held for any change to the three

A project is one working folder. All calls block.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import field, replace

from dlaunch.launcher import codec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.record.entry import Process
from dlaunch.launcher.remote.sync import tree
from dlaunch.launcher.remote.sync.cache import Cache, Fetch
from dlaunch.launcher.remote.sync.manifest import BOOKKEEPING, Manifest

_STATE, _NODE = "state.json", "node-"
_LARGEST_RECORD = 1 << 20
# Another host's process cannot be seen, so a node keeps touching its file.
_TOUCH_PERIOD, _SILENCE = 300, 3600
_CACHE_LIFE = 30 * 86400


@dataclass(frozen=True)
class _State:
    snapshots: list[str] = field(default_factory=list)  # whose files may be in the folder
    current: str = ""  # once it is whole
    attempt: int = -1  # that it was put there for


def location(env: Mapping[str, str]) -> str:
    data = env.get("XDG_DATA_HOME", "")
    if not os.path.isabs(data):  # the XDG specification says to ignore a relative path
        data = os.path.expanduser("~/.local/share")
    return os.path.join(os.path.abspath(data), "dlaunch", "sync")


class Project:
    def __init__(self, root: str, name: str) -> None:
        self.root, self.name, self.path = root, name, os.path.join(root, name)
        self._books = os.path.join(root, BOOKKEEPING, name)
        self.jobs_path, self._lock_path = os.path.join(self._books, "jobs"), os.path.join(self._books, "lock")
        self.cache = Cache(os.path.join(self._books, "files"))

    def make(self) -> None:
        os.makedirs(self.root, 0o700, exist_ok=True)
        os.makedirs(self.jobs_path, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(os.path.join(self.root, ".gitignore"), "x") as file:
            file.write("*\n")  # a home may be a repository

    @contextlib.contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Raises BlockingIOError unless it may wait."""
        with open(self._lock_path, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError:
                pass  # a file system without locks: hosts that share it may then do the same work twice
            yield

    def jobs(self) -> list[JobFolder]:
        return [JobFolder(self, name) for name in os.listdir(self.jobs_path)]

    def prune_cache(self) -> None:
        """Down to what running jobs hold. A job's end does not call this, so its files serve the next."""
        self.cache.keep_only([snapshot for job in self.jobs() for snapshot in job.state.snapshots])
        os.utime(self._lock_path)

    def clear_abandoned(self) -> None:
        """What killed nodes have left, and a cache that has long been unused."""
        with contextlib.suppress(OSError), self.locked(wait=False):
            for job in self.jobs():
                job.clear_if_unused()
            if not self.jobs() and time.time() - os.stat(self._lock_path).st_mtime > _CACHE_LIFE:
                self.prune_cache()

    def all_on_host(self) -> list[Project]:
        return [Project(self.root, name) for name in os.listdir(os.path.dirname(self._books))]


class JobFolder:
    def __init__(self, project: Project, name: str) -> None:
        self.project, self.path = project, os.path.join(project.path, name)
        self._books = os.path.join(project.jobs_path, name)
        self._draft = os.path.join(self._books, f"draft-{os.urandom(6).hex()}")
        self._has_left = threading.Event()

    @property
    def state(self) -> _State:
        try:
            return codec.loads(_State, codec.read_file(os.path.join(self._books, _STATE), _LARGEST_RECORD))
        except (OSError, ValueError):
            return _State()

    def enter(self, node: str) -> None:
        """A node that replaces a lost one gives the same name."""
        self.project.make()
        with self.project.locked():
            os.makedirs(self._books, exist_ok=True)
            self._write(_NODE + node, Process.current())
        threading.Thread(target=self._keep_touching, args=(node,), name="sync", daemon=True).start()

    def manifest(self, snapshot: str, fetch: Fetch) -> Manifest:
        with self.project.locked():
            self.project.cache.fill([snapshot], fetch, self._draft)
            return self.project.cache.manifest(snapshot)

    def install(self, snapshot: str, attempt: int, fetch: Fetch) -> list[str]:
        """Unless a later attempt's is there. Returns the changed paths where the job's own file stays."""
        cache = self.project.cache
        if self.state.current == snapshot:  # without the lock, which another job may hold for long
            return []
        with self.project.locked():
            state = self.state
            if attempt < state.attempt or state.current == snapshot or self._has_left.is_set():
                return []
            self._write(_STATE, replace(state, snapshots=[*state.snapshots, snapshot], current=""))
            cache.fill([snapshot], fetch, self._draft)
            new, before = cache.manifest(snapshot), cache.manifest(state.current)
            cache.fill(new.digests, fetch, self._draft)
            for old in state.snapshots:
                tree.remove(self.path, cache.manifest(old), keep=new)
            blocked = tree.add(self.path, new, cache.path, self._draft)
            self._write(_STATE, _State([snapshot], snapshot, attempt))
            self.project.prune_cache()
        return [path for path in blocked if state.current and new.entries[path] != before.entries.get(path)]

    def leave(self, node: str) -> bool:
        """Whether it was the last, and the job has left outputs."""
        with self.project.locked():
            self.release(node)
            return self.clear_if_unused() and os.path.isdir(self.path)

    def release(self, node: str) -> None:
        self._has_left.set()
        if self._user(path := os.path.join(self._books, _NODE + node)) == Process.current():
            os.unlink(path)

    def clear_if_unused(self) -> bool:
        """The caller holds the lock."""
        if any(self._is_in_use(name) for name in os.listdir(self._books) if name.startswith(_NODE)):
            return False
        for snapshot in self.state.snapshots:
            tree.remove(self.path, self.project.cache.manifest(snapshot), keep=Manifest())
        shutil.rmtree(self._books)
        with contextlib.suppress(OSError):  # they hold outputs
            os.rmdir(self.path)
            os.rmdir(self.project.path)
        return True

    def _is_in_use(self, name: str) -> bool:
        user = self._user(path := os.path.join(self._books, name))
        is_alive = user.is_alive() if user else None
        return time.time() - os.stat(path).st_mtime < _SILENCE if is_alive is None else is_alive

    @staticmethod
    def _user(path: str) -> Process | None:
        try:
            return codec.loads(Process, codec.read_file(path, _LARGEST_RECORD))
        except (OSError, ValueError):
            return None

    def _keep_touching(self, node: str) -> None:
        while not self._has_left.wait(_TOUCH_PERIOD):
            with contextlib.suppress(OSError):
                os.utime(os.path.join(self._books, _NODE + node))

    def _write(self, name: str, value: object) -> None:
        with open(self._draft, "wb") as file:
            file.write(codec.dumps(value))
        os.replace(self._draft, os.path.join(self._books, name))
