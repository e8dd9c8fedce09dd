"""A detached job's output on disk: a folder for each node, of files that are named by their offsets.

No file is renamed or rewritten, so a reader on any host needs only its offset to go on.
"""

from __future__ import annotations

import errno
import os
import signal
import threading
from collections import deque
from collections.abc import Callable

from dlaunch.launcher import formatting
from dlaunch.launcher.logs.buffer import LIMIT, Buffer
from dlaunch.launcher.logs.chunks import Page
from dlaunch.launcher.record import archive

_FILE = 2 << 20
_RECORD_ROOM = 512 << 10  # the limit holds with the node's record and its draft
_LEAST_LIMIT = 512 << 10
_PAUSE, _PAUSE_AFTER_ERROR = 0.05, 1.0
_PATIENCE = 5.0


def read(folder: str, offset: int, size: int, rank: str = "") -> Page:
    """What is missing or damaged is passed over."""
    starts = sorted(int(name) for name in archive.names(folder) if name.isdecimal())
    first = max((start for start in starts if start <= offset), default=0)
    for start in (start for start in starts if start >= first):
        at = max(start, offset)
        try:
            with open(_path(folder, start), "rb", opener=_without_waiting) as file:
                data = os.pread(file.fileno(), size, at - start)
            end = starts[-1] + os.stat(_path(folder, starts[-1])).st_size
        except OSError:  # the oldest has just gone
            continue
        if (page := Page.of(at, data, end, rank)).next > at:
            return page
    return Page(offset, offset, offset, [])


def _path(folder: str, start: int) -> str:
    return os.path.join(folder, f"{start:015}")


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


class NodeFiles:
    def __init__(self, folder: str, limit: int = LIMIT - _RECORD_ROOM) -> None:
        self._folder, self.limit = folder, limit
        self._files: deque[range] = deque()  # the offsets in each
        self.end = 0

    def write(self, offset: int, data: bytes) -> None:
        """Whole chunks. After an error, the same may be written again."""
        if not self._files or offset != self.end or len(self._files[-1]) >= min(_FILE, self.limit // 4):
            self._begin_file(offset)
        self._trim(self.limit - len(data))
        try:
            fd = os.open(_path(self._folder, self._files[-1].start), os.O_WRONLY)
        except FileNotFoundError:  # the user has cleared the folder
            self._begin_file(offset)
            fd = os.open(_path(self._folder, offset), os.O_WRONLY)
        # Closed each time, since only then does NFS show it to other hosts.
        with open(fd, "wb") as file:
            file.seek(len(self._files[-1]))
            file.write(data)
        self.end = offset + len(data)
        self._files[-1] = range(self._files[-1].start, self.end)

    def halve(self) -> None:
        """The home is full. Leave room for the record, the user's files and the newest output."""
        self.limit = min(self.limit, max(sum(map(len, self._files)) // 2, _LEAST_LIMIT))
        self._trim(self.limit)

    def _begin_file(self, offset: int) -> None:
        if self._files and not self._files[-1]:
            archive.remove(_path(self._folder, self._files.pop().start))
        archive.make_private(self._folder)
        os.close(os.open(_path(self._folder, offset), os.O_WRONLY | os.O_CREAT, 0o600))
        self._files.append(range(offset, offset))
        self.end = offset

    def _trim(self, size: int) -> None:
        while len(self._files) > 1 and sum(map(len, self._files)) > size:
            archive.remove(_path(self._folder, self._files.popleft().start))


class OutputWriter:
    """Writes nodes' buffers to their folders, on a thread. While the disk is slow, the buffers fill."""

    def __init__(self, folder: str, warn: Callable[[str], None]) -> None:
        """`warn` is called on that thread."""
        self.folder, self._warn = folder, warn
        self._nodes: dict[str, tuple[Buffer, NodeFiles]] = {}
        self._has_news, self._is_closing = threading.Event(), threading.Event()
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name="dlaunch-output", daemon=True)
        self._thread.start()

    def add(self, node_id: str, buffer: Buffer) -> None:
        buffer.hold(self, 0)
        self._nodes = {**self._nodes, node_id: (buffer, NodeFiles(os.path.join(self.folder, node_id)))}

    def wake(self) -> None:
        if not self._has_news.is_set():
            self._has_news.set()

    def close(self) -> None:
        """It blocks for as long as the rest is being written."""
        self._is_closing.set()
        self._has_news.set()
        before = -1
        while self._thread.is_alive() and before < (
            now := sum(files.end for _, files in self._nodes.values())
        ):
            before = now
            self._thread.join(_PATIENCE)

    def _work(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the agent's
        while True:
            self._has_news.wait()
            self._has_news.clear()
            is_last = self._is_closing.is_set()
            failed = [node for node in self._nodes.values() if not (self._write(*node) or self._write(*node))]
            if is_last:
                return
            if failed:
                self._has_news.set()
            self._is_closing.wait(_PAUSE_AFTER_ERROR if failed else _PAUSE)

    def _write(self, buffer: Buffer, files: NodeFiles) -> bool:
        """False after an error, which may have made room for another try."""
        end = buffer.end
        try:
            while files.end < end:
                files.write(*buffer.read(files.end))
                buffer.hold(self, files.end)
        except OSError as error:
            then = "the job goes on, and some may be lost"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                files.halve()
                then = f"at most the last {formatting.size(files.limit)} of a node are kept"
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"warning: cannot write the output to {self.folder}: {error.strerror}; {then}")
            return False
        return True
