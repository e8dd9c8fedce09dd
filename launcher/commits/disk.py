"""--state-dir. Every later release must read these files.

    step-00000120-ORIGIN-SERIAL/
        commit.json                              the version, the step and the layout of the ranks
        rank-R.safetensors                       each rank's own values, and its pieces of sharded ones
        shared-I-of-N.safetensors                the replicated values
        node-K.json, shared.json                 each lists the sizes and checksums of some of those

A list is written after the files that it names, so a commit without all of its lists is incomplete.
All calls block.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import shutil
import stat
import time
from collections.abc import Mapping
from dataclasses import field

from dlaunch.launcher import codec
from dlaunch.launcher.commits.memory import Buffer, Digest, Part, holding_of
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import Commit, Holding

FORMAT = 1
_FOLDER = re.compile(r"step-(\d{8,18})-([\w.-]+)-(\d{1,18})", re.ASCII)
_LIST = re.compile(r"(node-\d+|shared)\.json")
_LARGEST_JSON = 64 << 20
_LOCK = ".lock-"
_CLAIM_PATIENCE = 5.0  # a node that has claimed some files, and has written nothing for this long, is gone


@dataclass(frozen=True)
class _Version:
    version: int


@dataclass(frozen=True)
class _Description(_Version):
    commit: Commit | None = None


@dataclass(frozen=True)
class _PartList:
    parts: dict[str, Digest]


@dataclass
class SavedCommit:
    commit: Commit  # without a layout if its description cannot be read
    parts: dict[str, Digest] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)  # that have been read; they never change

    @functools.cached_property
    def holding(self) -> Holding:
        """Once it has been scanned."""
        return holding_of(self.commit, self.parts, on_disk=True)


class StateFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.saved: dict[str, SavedCommit] = {}
        self._lock: int | None = None

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def has_news_for(self, run: str, first_serial: int) -> bool:
        """Whether another job has written a commit that this one's plan did not know of."""
        commits = [saved.commit for saved in self.saved.values()]
        return any(each.serial >= first_serial and not each.origin.startswith(run) for each in commits)

    def scan(self) -> None:
        if os.path.exists(os.path.join(self.path, "commit.json")):
            raise RequestError(f"--state-dir {self.path} is one commit; give the folder that holds it")
        found = (self._scan(match) for match in map(_FOLDER.fullmatch, os.listdir(self.path)) if match)
        self.saved = {saved.commit.name: saved for saved in found}

    def _scan(self, match: re.Match[str]) -> SavedCommit:
        folder, saved = os.path.join(self.path, match[0]), self.saved.get(match[0])
        if saved is None or not saved.commit.layout:
            saved = SavedCommit(self._describe(folder) or Commit(int(match[3]), int(match[1]), match[2], []))
        saved = SavedCommit(saved.commit, dict(saved.parts), set(saved.lists))  # another thread reads the old
        with contextlib.suppress(OSError):
            for name in set(filter(_LIST.fullmatch, os.listdir(folder))) - saved.lists:
                with contextlib.suppress(OSError, ValueError):
                    text = codec.read_file(os.path.join(folder, name), _LARGEST_JSON)
                    saved.parts |= codec.loads(_PartList, text).parts
                    saved.lists.add(name)
        return saved

    def _describe(self, folder: str) -> Commit | None:
        try:
            text = codec.read_file(os.path.join(folder, "commit.json"), _LARGEST_JSON)
            if codec.loads(_Version, text).version > FORMAT:
                raise RequestError(
                    f"{folder} was written by a later dlaunch; upgrade, or use another --state-dir"
                )
            commit = codec.loads(_Description, text).commit
        except (OSError, ValueError):
            return None
        is_sound = commit and commit.name == os.path.basename(folder) and {*map(len, commit.layout)} == {2}
        return commit if is_sound else None

    def lock(self, run: str) -> None:
        """A job's nodes share a lock on a file of that job's, which goes with the last of them."""
        own = os.path.join(self.path, _LOCK + run)
        while self._lock is None or not os.path.exists(own):  # another job may take it for stale just now
            self._lock = os.open(own, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        for name in os.listdir(self.path):
            if name.startswith(_LOCK) and name != _LOCK + run and not self._remove_if_stale(name):
                raise RequestError(
                    f"another job is using --state-dir {self.path}; stop it, or use another folder"
                )

    def unlock(self, run: str) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._remove_if_stale(_LOCK + run)

    def _remove_if_stale(self, name: str) -> bool:
        try:
            with open(os.path.join(self.path, name), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(file.name)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def load(self, commit: str, name: str, buffer: Buffer) -> Part | None:
        """None if it is damaged."""
        part = Part(buffer, self.saved[commit].parts[name])
        path = os.path.join(self.path, commit, f"{name}.safetensors")
        try:
            found = os.stat(path)
            if not stat.S_ISREG(found.st_mode) or found.st_size != part.digest.size:
                return None
            with open(path, "rb") as file:
                return part if file.readinto(part.data) and part.is_intact() else None
        except FileNotFoundError:
            return None

    def write(self, commit: Commit, lists: Mapping[str, Mapping[str, Part]], *, to_the_end: bool) -> None:
        """What another node has claimed is left to it; `to_the_end` waits, and takes over if it dies."""
        folder = os.path.join(self.path, commit.name)
        os.makedirs(folder, exist_ok=True)
        left, size, changed = list(lists), -1, 0.0
        while (
            left := [name for name in left if not self._write_list(commit, name, lists[name])]
        ) and to_the_end:
            if size != (size := _size_of(folder)):
                changed = time.monotonic()
            elif time.monotonic() - changed > _CLAIM_PATIENCE:
                for name in left:
                    _remove(_claim_of(folder, name))
            time.sleep(0.05)

    def _write_list(self, commit: Commit, list_name: str, parts: Mapping[str, Part]) -> bool:
        """False if another node is at it."""
        folder = os.path.join(self.path, commit.name)
        claim, part_list = _claim_of(folder, list_name), os.path.join(folder, f"{list_name}.json")
        try:
            os.close(os.open(claim, os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return False
        try:
            if os.path.exists(part_list):
                return True
            _write(os.path.join(folder, "commit.json"), codec.dumps(_Description(FORMAT, commit)))
            for name, part in parts.items():
                _write(os.path.join(folder, f"{name}.safetensors"), part.data)
            _write(part_list, codec.dumps(_PartList({name: part.digest for name, part in parts.items()})))
            for path in (folder, self.path):
                _sync_folder(path)
        finally:
            _remove(claim)
        return True

    def remove_before(self, commit: Commit, keep: str) -> None:
        for name, saved in self.saved.items():
            if saved.commit.serial < commit.serial and name != keep:
                shutil.rmtree(os.path.join(self.path, name), ignore_errors=True)  # other nodes are at it too


def _write(path: str, data: bytes | memoryview) -> None:
    draft = f"{path}.{os.urandom(4).hex()}.draft"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        _remove(draft)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _claim_of(folder: str, list_name: str) -> str:
    return os.path.join(folder, f".{list_name}.claim")


def _size_of(folder: str) -> int:
    try:
        return sum(entry.stat().st_size for entry in os.scandir(folder))
    except FileNotFoundError:  # a draft has just been renamed
        return -1


def _sync_folder(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system can
            os.fsync(fd)
    finally:
        os.close(fd)
