"""The job's snapshots on the launcher's machine: one tar file, with each content once, named by its digest.

The file has no name, so nothing of it outlives the launcher.
"""

from __future__ import annotations

import io
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from dlaunch.launcher import codec
from dlaunch.launcher.remote.sync import listing
from dlaunch.launcher.remote.sync.listing import Listing
from dlaunch.launcher.remote.sync.manifest import CHUNK, Entry, Manifest, digest_of
from dlaunch.launcher.remote.working_folder import WorkingFolder

_BLOCK = tarfile.BLOCKSIZE


class Archive:
    """One thread may add to it while another reads."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._members: dict[str, tuple[int, int]] = {}  # where each begins and ends
        self._end = 0

    def close(self) -> None:
        self._file.close()

    def add_snapshot(self, folder: WorkingFolder, found: Listing) -> tuple[str, Manifest]:
        entries = {}
        try:
            for path in found:
                if entry := self._add_entry(folder, path, found):
                    entries[path] = entry
            data = codec.dumps(manifest := Manifest(entries))
            snapshot = self._add(io.BytesIO(data), len(data))
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"--sync cannot keep its snapshot in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from None
        return snapshot, manifest

    def tar_of(self, digests: Iterable[str]) -> Iterator[bytes]:
        """In pieces."""
        for begin, end in sorted(self._members[digest] for digest in digests):
            for offset in range(begin, end, CHUNK):
                yield os.pread(self._file.fileno(), min(CHUNK, end - offset), offset)
        yield bytes(2 * _BLOCK)

    def _add_entry(self, folder: WorkingFolder, path: str, found: Listing) -> Entry | None:
        whole, mode = os.path.join(folder.path, path), found[path].st_mode
        if stat.S_ISDIR(mode):
            return Entry("folder")
        try:
            if stat.S_ISLNK(mode):
                return Entry("link", _link_target(folder, path, found))
            file = open(whole, "rb")  # noqa: SIM115
        except FileNotFoundError:  # deleted since it was listed
            return None
        except OSError as error:
            raise listing.unreadable(whole, error) from None
        with file:
            status = os.fstat(file.fileno())
            return Entry("file", self._add(file, status.st_size), status.st_mode & 0o777, status.st_mtime_ns)

    def _add(self, source: IO[bytes], size: int) -> str:
        """The header is written last, since it holds the digest."""
        file, begin = self._file, self._end
        file.seek(begin + _BLOCK)
        member = tarfile.TarInfo(digest_of(source, file, size))
        if member.name not in self._members:
            member.size = file.tell() - begin - _BLOCK
            file.write(bytes(-member.size % _BLOCK))
            self._end = file.tell()
            file.seek(begin)
            file.write(member.tobuf(tarfile.USTAR_FORMAT))
            self._members[member.name] = begin, self._end
        return member.name


def _link_target(folder: WorkingFolder, path: str, found: Listing) -> str:
    """A link to something that is sent stays within the snapshot. Any other leads where it leads here."""
    target, parent = os.readlink(os.path.join(folder.path, path)), os.path.dirname(path)
    whole = os.path.normpath(os.path.join(folder.real_path, parent, target))
    if (within := folder.relative(whole)) and (within in found or within == os.curdir):
        stays_inside = not os.path.isabs(target) and os.path.normpath(os.path.join(parent, target)) == within
        return target if stays_inside else os.path.relpath(within, parent or os.curdir)
    return whole if not os.path.isabs(target) and os.path.lexists(whole) else target
