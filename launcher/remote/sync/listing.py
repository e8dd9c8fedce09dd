"""Which files `--sync` sends: what git tracks or does not ignore, and outside a repository all of them."""

from __future__ import annotations

import os
import re
import stat
import subprocess
from collections import Counter, deque
from collections.abc import Callable, Iterator

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.remote.sync.manifest import BOOKKEEPING, parents
from dlaunch.store.retry import Deadline

MOST_BYTES, MOST_FILES = 1 << 30, 100_000
# Past a limit the count goes on for this long, to find the largest folders.
_COUNTING_TIME = 2.0
_LARGEST_SHOWN = 3
_NEVER_SENT = (".git", "__pycache__")
# A git hook sets these for its own repository.
_REPOSITORY_VARIABLES = re.compile("GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|PREFIX)")

Listing = dict[str, os.stat_result]  # by relative path


def list_files(folder: str, is_left_out: Callable[[str], object]) -> Listing:
    """Files, links and folders. Raises RequestError, also past a limit."""
    tracked = _ask_git(folder) if _has_git_above(folder) else None
    found: Listing = {}
    sizes: Counter[str] = Counter()  # by the folders and files at the top
    counts: Counter[str] = Counter()
    size, count, deadline = 0, 0, None
    for path, status in _walk(folder, tracked, is_left_out):
        found[path] = status
        if not stat.S_ISDIR(status.st_mode):
            top = "".join(path.partition(os.sep)[:2])
            own = status.st_size if stat.S_ISREG(status.st_mode) else 0
            sizes[top], counts[top] = sizes[top] + own, counts[top] + 1
            size, count = size + own, count + 1
        if size > MOST_BYTES or count > MOST_FILES:
            deadline = deadline or Deadline(_COUNTING_TIME)
            if not deadline.left:
                break
    if deadline:
        raise RequestError(_too_large(folder, sizes, counts, in_repository=tracked is not None))
    return found


def describe(found: Listing) -> str:
    files = [status for status in found.values() if not stat.S_ISDIR(status.st_mode)]
    return f"{formatting.count(len(files), 'file')} ({formatting.size(sum(f.st_size for f in files))})"


def _walk(
    folder: str, tracked: list[str] | None, is_left_out: Callable[[str], object]
) -> Iterator[tuple[str, os.stat_result]]:
    """Each folder comes before what it holds. No link is followed."""
    folders = {""}
    # A folder, and git's paths within it. Without those, the folder is read.
    pending = deque([("", tracked)])
    while pending:
        base, listed = pending.popleft()
        for name in _names_in(os.path.join(folder, base)) if listed is None else listed:
            path = os.path.join(base, name)
            if os.path.basename(path) in _NEVER_SENT or os.path.dirname(path) not in folders:
                continue
            if is_left_out(path) or not (status := _status(whole := os.path.join(folder, path))):
                continue
            if stat.S_ISDIR(status.st_mode):
                if os.path.lexists(os.path.join(whole, BOOKKEEPING)):
                    continue
                folders.add(path)
                if os.path.lexists(os.path.join(whole, ".git")):  # a submodule, or a repository of its own
                    pending.append((path, _ask_git(whole)))
                elif listed is None:
                    pending.append((path, None))
            elif not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
                continue
            yield path, status


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):  # git still lists what was deleted
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise unreadable(folder, error) from None


def unreadable(path: str, error: OSError) -> RequestError:
    return RequestError(
        f"--sync cannot read {path}: {error.strerror}; make it readable, move it, or have git ignore it"
    )


def _has_git_above(folder: str) -> bool:
    folder = os.path.realpath(folder)
    return any(os.path.lexists(f"{each}/.git") for each in (*parents(folder), folder))


def _ask_git(folder: str) -> list[str] | None:
    """With the folders on the way, sorted. None if git finds no repository there."""
    paths: set[str] = set()
    # Only the second lists a folder that is empty, into which a script may want to write.
    for which in ("--cached", "--directory"):
        command = ["git", "ls-files", "-z", "--others", "--exclude-standard", which]
        env = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLES.fullmatch(name)}
        try:
            done = subprocess.run(
                command, cwd=folder, env=env | {"LC_ALL": "C"}, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise RequestError(
                f"--sync needs git to tell what is ignored in {folder}, "
                f"but cannot run it: {error.strerror}; install git"
            ) from None
        if b"not a git repository (or any" in done.stderr:
            return None
        if done.returncode and which == "--cached":
            said = os.fsdecode(done.stderr).strip()
            raise RequestError(f"--sync needs git to tell what is ignored in {folder}, but git says: {said}")
        paths.update(os.path.normpath(path) for path in os.fsdecode(done.stdout).split("\0"))
    paths -= {os.curdir}
    return sorted(paths.union(*map(parents, paths)))


def _too_large(folder: str, sizes: Counter[str], counts: Counter[str], *, in_repository: bool) -> str:
    size, count = sum(sizes.values()), sum(counts.values())
    shares = {top: max(sizes[top] / MOST_BYTES, counts[top] / MOST_FILES) for top in counts}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    fix = (
        "List what the hosts do not need in .gitignore (if git tracks it, also: git rm -r --cached PATH)"
        if in_repository
        else "Run `git init` and list what the hosts do not need in .gitignore, or move it away"
    )
    lines = [
        f"--sync sends at most 1 GiB and {MOST_FILES:,} files, but {folder} has at least "
        f"{formatting.size(size)} in {formatting.count(count, 'file')}. The largest:",
        *(
            f"{top}  {formatting.size(sizes[top])}, {formatting.count(counts[top], 'file')}"
            for top in largest
        ),
        f"{fix}. Give data by a path that every host has.",
    ]
    return "\n".join(lines)
