"""A host's copy of each content that it was sent from one working folder, named by its digest.

Jobs get copies, never links, so none can change what another runs.
"""

from __future__ import annotations

import contextlib
import os
import tarfile
from collections.abc import Callable, Collection, Iterable
from typing import IO

from dlaunch.launcher import codec
from dlaunch.launcher.remote.sync.manifest import Manifest, digest_of, is_file_with

# Asks the launcher for these digests, and returns the tar stream that holds them.
Fetch = Callable[[list[str]], IO[bytes]]


class Cache:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._manifests: dict[str, Manifest] = {}

    def path(self, digest: str) -> str:
        return os.path.join(self._folder, digest)

    def manifest(self, snapshot: str) -> Manifest:
        """An empty one if it is missing or damaged, so that no file is taken for ours."""
        if snapshot not in self._manifests and is_file_with(self.path(snapshot), snapshot):
            with open(self.path(snapshot), "rb") as file:
                self._manifests[snapshot] = codec.loads(Manifest, file.read())
        return self._manifests.get(snapshot, Manifest())

    def fill(self, digests: Iterable[str], fetch: Fetch, draft: str) -> None:
        """What is here is read once more: a crash may have cut it short."""
        missing = {digest for digest in digests if not is_file_with(self.path(digest), digest)}
        if not missing:
            return
        os.makedirs(self._folder, exist_ok=True)
        with (
            fetch(sorted(missing)) as stream,
            contextlib.suppress(tarfile.TarError),
            tarfile.open(fileobj=stream, mode="r|") as archive,
        ):
            for member in archive:
                with open(draft, "wb") as file:
                    digest = digest_of(archive.extractfile(member) or file, file)
                os.replace(draft, self.path(digest))
                missing.discard(digest)

        if missing:
            raise OSError("the files arrived damaged; the login must pass stdin on unchanged")

    def keep_only(self, snapshots: Collection[str]) -> None:
        wanted = set(snapshots).union(*(self.manifest(snapshot).digests for snapshot in snapshots))
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder)) - wanted:
                os.unlink(self.path(name))
            if not wanted:
                os.rmdir(self._folder)
