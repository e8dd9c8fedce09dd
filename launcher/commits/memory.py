"""The parts that a node holds in memory. They are files without names, so no rank's death removes them,
and the size of /dev/shm does not limit them."""

from __future__ import annotations

import contextlib
import mmap
import os
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import field

from dlaunch.launcher.child import system
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import Commit, Holding

_MOST_LISTED = 64


def own_name(rank: int) -> str:
    return f"rank-{rank}"


def shared_name(index: int, parts: int) -> str:
    """Nodes with different numbers of ranks divide the replicated values differently."""
    return f"shared-{index}-of-{parts}"


def shared_names(parts: int) -> list[str]:
    return [shared_name(index, parts) for index in range(parts)]


def nodes_among(commit: Commit, names: Collection[str]) -> list[int]:
    """The node ranks of which these parts have any rank's own."""
    nodes, numbers = commit.nodes, (name.removeprefix("rank-") for name in names)
    ranks = (int(number) for number in numbers if number.isdecimal())
    return sorted({nodes.locate(rank)[0] for rank in ranks if rank < nodes.world_size})


def holding_of(commit: Commit, names: Collection[str], *, on_disk: bool) -> Holding:
    """Only whole nodes count, and whole sets of shared parts."""
    ranks = commit.nodes
    nodes = [n for n in nodes_among(commit, names) if all(own_name(rank) in names for rank in ranks[n])]
    sizes = {nproc for _, nproc in commit.layout}
    shared = next((n for n in sorted(sizes) if all(name in names for name in shared_names(n))), 0)
    if not on_disk or len(nodes) <= _MOST_LISTED:
        return Holding(commit, nodes, shared, on_disk)
    if len(nodes) == len(ranks):
        return Holding(commit, [], shared, on_disk, has_all=True)
    # A status must not grow with the job. Between them, the nodes that share this folder still name all.
    return Holding(commit, sorted(random.SystemRandom().sample(nodes, _MOST_LISTED)), shared, on_disk)


class Buffer:
    """It is used again for later commits, since touching new pages costs more than copying."""

    def __init__(self, name: str) -> None:
        self.fd = system.anonymous_file(name)
        self._map: mmap.mmap | None = None

    def view(self, size: int) -> memoryview:
        if size and (self._map is None or len(self._map) < size):
            if os.fstat(self.fd).st_size < size:
                os.ftruncate(self.fd, size)
            self._map = mmap.mmap(self.fd, 0)
        return memoryview(self._map or bytearray())[:size]

    def __del__(self) -> None:
        os.close(self.fd)


@dataclass(frozen=True)
class Digest:
    size: int
    xxh3_128: str

    @classmethod
    def of(cls, data: memoryview) -> Digest:
        import xxhash

        return cls(len(data), xxhash.xxh3_128_hexdigest(data))


@dataclass(frozen=True)
class Part:
    buffer: Buffer
    digest: Digest

    @property
    def data(self) -> memoryview:
        return self.buffer.view(self.digest.size)

    def is_intact(self) -> bool:
        return Digest.of(self.data) == self.digest


@dataclass
class HeldCommit:
    commit: Commit
    parts: dict[str, Part] = field(default_factory=dict)
    readers: int = 0


class CommitMemory:
    def __init__(self) -> None:
        self._commits: dict[str, HeldCommit] = {}
        self._free: dict[str, list[Buffer]] = {}  # by the name of the part

    def __iter__(self) -> Iterator[HeldCommit]:
        return iter(list(self._commits.values()))

    def get(self, name: str) -> HeldCommit | None:
        return self._commits.get(name)

    def take_buffer(self, name: str) -> Buffer:
        return free.pop() if (free := self._free.get(name)) else Buffer(name)

    def give_back(self, name: str, buffer: Buffer) -> None:
        self._free.setdefault(name, []).append(buffer)

    def add(self, commit: Commit, parts: dict[str, Part]) -> HeldCommit:
        held = self._commits.setdefault(commit.name, HeldCommit(commit))
        held.parts.update(parts)
        return held

    def drop(self, is_obsolete: Callable[[Commit], bool]) -> None:
        for held in self:
            if is_obsolete(held.commit):
                del self._commits[held.commit.name]
                self._recycle(held)

    def keep_free(self, names: Collection[str]) -> None:
        """Let go of all other spare buffers."""
        self._free = {name: buffers for name, buffers in self._free.items() if name in names}

    @contextlib.contextmanager
    def reading(self, held: HeldCommit) -> Iterator[None]:
        """Meanwhile its buffers are not written to again."""
        held.readers += 1
        try:
            yield
        finally:
            held.readers -= 1
            if self._commits.get(held.commit.name) is not held:
                self._recycle(held)

    def _recycle(self, held: HeldCommit) -> None:
        while held.parts and not held.readers:
            name, part = held.parts.popitem()
            self.give_back(name, part.buffer)
