"""Prints chunks as the job's console does: in whole lines, behind their prefixes, each on its stream."""

from __future__ import annotations

import errno
import os
import select
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable

from dlaunch.launcher import formatting
from dlaunch.launcher.control.logs.merge import IS_GAP, Source
from dlaunch.launcher.control.lookup import ControlError
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.buffer import LIMIT, RECENT
from dlaunch.launcher.logs.chunks import Chunk
from dlaunch.launcher.output.console import STDERR, STDOUT
from dlaunch.launcher.output.lines import LineBuffer
from dlaunch.launcher.output.screen import Screen
from dlaunch.launcher.output.writer import Writer

_READ_AHEAD = 64 << 20  # of a pager, so that the job's end is here before the job has gone


class _Stream:
    """Of one rank in one attempt."""

    def __init__(self, fd: int, prefix: bytes) -> None:
        self.fd, self.prefix, self.lines = fd, prefix, LineBuffer(splits=bool(prefix))
        self.is_redrawing = False  # its unfinished line is a progress bar


class Printer:
    """Raises BrokenPipeError once nobody reads."""

    def __init__(self, *, by_rank: bool) -> None:
        self._by_rank, self._attempt = by_rank, 0
        self.has_shown_output = self.has_hidden_output = False
        self._progress = threading.Event()
        self._error: tuple[str, OSError] | None = None
        self._writer = Writer(self._on_error, self._progress.set)
        self._writer.awaited = True
        self._screens = {STDOUT: Screen(terminal=False)}
        shared = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self._screens[STDERR] = self._screens[STDOUT] if shared else Screen(terminal=False)
        self._streams: defaultdict[Source, dict[tuple[bytes, int], _Stream]] = defaultdict(dict)
        self._said: Counter[bytes] = Counter()
        self._said_by: defaultdict[Source, Counter[bytes]] = defaultdict(Counter)
        self._unwritten: list[tuple[int, list[bytes]]] = []

    def show(self, batch: Iterable[tuple[Source, Chunk]]) -> None:
        for source, chunk in batch:
            if chunk.flags & IS_GAP:
                self._show_gap(source)
            elif chunk.flags & chunks.IS_OWN:
                self._show_own(source, chunk.data)
            elif chunk.flags & chunks.IS_HIDDEN and not self._by_rank:
                self.has_hidden_output = True
            elif not chunk.flags & chunks.IS_LAST:
                self._show_output(source, chunk)
        for streams in self._streams.values():
            for stream in streams.values():
                if stream.is_redrawing:
                    self._write(stream, stream.lines.take())
        self._flush(_READ_AHEAD)

    def say(self, text: str) -> None:
        self._say("\n".join([*formatting.own_lines(text), ""]).encode(errors="backslashreplace"))
        self._flush(_READ_AHEAD)

    def end_lines(self) -> None:
        for streams in self._streams.values():
            for stream in streams.values():
                self._end(stream)
        self._streams.clear()

    def close(self) -> None:
        self.end_lines()
        self._flush(0)

    def _show_output(self, source: Source, chunk: Chunk) -> None:
        if self._by_rank and chunk.attempt > self._attempt:  # dlaunch's own lines, which say so, are left out
            self._attempt = chunk.attempt
            self._say(b"dlaunch: attempt %d\n" % (chunk.attempt + 1))
        self.has_shown_output = True
        streams, data = self._streams[source], chunk.data
        key = chunk.label, STDERR if chunk.flags & chunks.IS_STDERR else STDOUT
        if key not in streams:
            streams[key] = _Stream(key[1], chunk.prefix)
            if chunk.flags & chunks.CONTINUES:  # the start of this line has gone
                data = data[data.find(b"\n") + 1 :]
        stream = streams[key]
        if not chunk.data:
            self._end(streams.pop(key))
            return
        stream.prefix = chunk.prefix
        _, newline, rest = data.rpartition(b"\n")
        stream.is_redrawing = b"\r" in rest or (stream.is_redrawing and not newline)
        self._write(stream, stream.lines.feed(data))

    def _show_own(self, source: Source, data: bytes) -> None:
        """What all nodes say alike is shown once."""
        self._said_by[source][data] += 1
        if self._said_by[source][data] > self._said[data]:
            self._said[data] += 1
            self._say(data)

    def _show_gap(self, source: Source) -> None:
        had_output = bool(self._streams.pop(source, None))
        detached, other = formatting.size(LIMIT), formatting.size(RECENT)
        self.say(
            f"{'some' if had_output else 'older'} output of {source.host or 'a node'} is gone: "
            f"a node keeps its last {detached} under --detach, and otherwise {other} while it runs"
        )

    def _end(self, stream: _Stream) -> None:
        self._write(stream, stream.lines.take())
        if self._screens[stream.fd].holds(stream) and (stream.prefix or os.isatty(stream.fd)):
            self._write(stream, b"\n")

    def _say(self, lines: bytes) -> None:
        self._queue(STDERR, self._screens[STDERR].append(self, b"", lines))

    def _write(self, stream: _Stream, data: bytes) -> None:
        if data:
            self._queue(stream.fd, self._screens[stream.fd].append(stream, stream.prefix, data))

    def _queue(self, fd: int, data: bytes) -> None:
        if not self._unwritten or self._unwritten[-1][0] != fd:
            self._unwritten.append((fd, []))
        self._unwritten[-1][1].append(data)

    def _flush(self, backlog: int) -> None:
        for fd, parts in self._unwritten:
            self._writer.write(fd, b"".join(parts))
        self._unwritten.clear()
        while self._writer.backlog > backlog and not self._error:
            self._progress.wait()
            self._progress.clear()
        poller = select.poll()  # `| head` has left, though the job may print nothing for hours
        poller.register(STDOUT, 0)
        has_left = backlog and any(events & select.POLLERR for _, events in poller.poll(0))
        if has_left or (self._error and self._error[1].errno == errno.EPIPE):
            raise BrokenPipeError
        if self._error:
            raise ControlError(f"cannot write {self._error[0]}: {self._error[1].strerror}")

    def _on_error(self, name: str, error: OSError) -> None:
        self._error = name, error
