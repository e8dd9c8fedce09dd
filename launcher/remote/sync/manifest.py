"""What a snapshot holds. Contents go by their digests, and a snapshot by that of its manifest."""

from __future__ import annotations

import functools
import os
from dataclasses import field
from typing import IO, Literal

from dlaunch.launcher.frozen import dataclass

CHUNK = 1 << 18
# In the folder where a host keeps its snapshots, which is never part of one.
BOOKKEEPING = ".dlaunch-sync"


@dataclass(frozen=True)
class Entry:
    kind: Literal["file", "link", "folder"]
    content: str = ""  # a file's digest, or a link's target
    mode: int = 0
    mtime_ns: int = 0


@dataclass(frozen=True)
class Manifest:
    entries: dict[str, Entry] = field(default_factory=dict)  # by relative path; folders that hold others too

    @functools.cached_property
    def digests(self) -> set[str]:
        return {entry.content for entry in self.entries.values() if entry.kind == "file"}

    def holds(self, path: str) -> bool:
        """Also if a link in it leads there."""
        return path == os.curdir or path in self.entries or self.has_link_on(path)

    def has_link_on(self, path: str) -> bool:
        return any(self.entries[each].kind == "link" for each in self.entries.keys() & {*parents(path), path})


def parents(path: str) -> list[str]:
    """Of a relative path, the outermost first."""
    return [path[:index] for index, character in enumerate(path) if character == os.sep]


def digest_of(source: IO[bytes], copy: IO[bytes] | None = None, limit: int = 1 << 62) -> str:
    import xxhash

    digest = xxhash.xxh3_128()
    while data := source.read(min(CHUNK, limit)):
        limit -= len(data)
        digest.update(data)
        if copy:
            copy.write(data)
    return digest.hexdigest()


def is_file_with(path: str, digest: str) -> bool:
    try:
        with open(path, "rb") as file:
            return digest_of(file) == digest
    except OSError:
        return False
