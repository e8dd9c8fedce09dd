"""Puts a snapshot's files into a job's folder, and takes them out again.

Invariants:
- Nothing is overwritten, and a file is removed only while it is exactly as it was put there.
- No link is followed, since one may lead to the user's originals.
- Each step can be repeated, so whoever comes next can finish what a killed node began.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import shutil
import stat
from collections.abc import Callable

from dlaunch.launcher.remote.sync.manifest import Entry, Manifest, is_file_with

_COARSEST_MTIME_NS = 2 * 10**9  # a file system may round the time that we set down by this much


def add(folder: str, new: Manifest, source_of: Callable[[str], str], draft: str) -> list[str]:
    """Returns the paths at which something else stands."""
    os.makedirs(folder, exist_ok=True)
    folders, blocked = {""}, []
    for path, entry in new.entries.items():
        whole = os.path.join(folder, path)
        if os.path.dirname(path) not in folders:
            continue
        if os.path.lexists(whole):
            if not _is_unchanged(whole, entry):
                blocked.append(path)
                continue
        elif entry.kind == "folder":
            os.makedirs(whole, exist_ok=True)
        elif entry.kind == "link":
            with contextlib.suppress(FileExistsError):  # a file system without locks lets two hosts in
                os.symlink(entry.content, whole)
        else:
            shutil.copyfile(source_of(entry.content), draft)
            os.chmod(draft, entry.mode)
            os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns))
            os.replace(draft, whole)
        if entry.kind == "folder":
            folders.add(path)
    return blocked


def remove(folder: str, old: Manifest, keep: Manifest) -> None:
    """What `old` has and `keep` has not."""

    @functools.cache
    def is_direct(parent: str) -> bool:
        is_link = os.path.islink(os.path.join(folder, parent) if parent else folder)
        return not is_link and (not parent or is_direct(os.path.dirname(parent)))

    for path, entry in reversed(old.entries.items()):
        whole = os.path.join(folder, path)
        if keep.entries.get(path) == entry or not is_direct(os.path.dirname(path)):
            continue
        with contextlib.suppress(OSError):  # such as a folder that holds outputs
            if entry.kind == "folder":
                os.rmdir(whole)
            elif _is_unchanged(whole, entry):
                _remove_bytecode(whole)
                os.unlink(whole)


def _is_unchanged(path: str, entry: Entry) -> bool:
    """A file that the job wrote again is its output, even with the same content."""
    status = os.lstat(path)
    if entry.kind == "folder":
        return stat.S_ISDIR(status.st_mode)
    if entry.kind == "link":
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == entry.content
    is_as_old = 0 <= entry.mtime_ns - status.st_mtime_ns < _COARSEST_MTIME_NS
    return stat.S_ISREG(status.st_mode) and is_as_old and is_file_with(path, entry.content)


def _remove_bytecode(path: str) -> None:
    """Python would also take it for that of a new file, if that has the same size and second."""
    stem, extension = os.path.splitext(os.path.basename(path))
    cache = os.path.join(os.path.dirname(path), "__pycache__")
    if extension == ".py" and not os.path.islink(cache):
        with contextlib.suppress(OSError):
            for name in glob.glob(f"{glob.escape(stem)}.*.pyc", root_dir=cache):
                os.unlink(os.path.join(cache, name))
            os.rmdir(cache)
