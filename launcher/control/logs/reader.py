"""Reads each node's output: from its files as far as they go, and beyond that from the node itself."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from dlaunch.launcher.control.logs import merge
from dlaunch.launcher.control.logs.merge import Source
from dlaunch.launcher.control.logs.nodes import Nodes
from dlaunch.launcher.control.lookup import FoundJob
from dlaunch.launcher.logs import chunks, files
from dlaunch.launcher.logs.chunks import Chunk
from dlaunch.launcher.logs.server import LARGEST_PAGE
from dlaunch.launcher.record import archive
from dlaunch.launcher.record.archive import EntryFile

_ALL_PAGES = 16 << 20
# A large job is asked less often.
_PAUSE, _PAGES_PER_SECOND = 0.1, 1000
_SEARCH_PERIOD, _RECORDS_PER_SECOND = 0.5, 100
_LAST_WRITE = 3.0  # from the verdict in the record until the output's end is on disk


class Reader:
    def __init__(self, found: FoundJob, nodes: Nodes, rank: str) -> None:
        self.found, self._nodes, self._rank = found, nodes, rank
        self.sources: dict[str, Source] = {}
        self._search()

    @property
    def launcher(self) -> EntryFile | None:
        nodes = self.found.run.nodes if self.found.run else []
        return next((node for node in nodes if node.entry.is_launcher), None)

    @property
    def is_running(self) -> bool:
        """By its record. Nodes end with their launcher, though theirs may look fresh for a while."""
        speaker = self.launcher or self.found.run
        return speaker is not None and speaker.seems_alive(self.found.now)

    def read(self, *, follow: bool) -> Iterator[list[tuple[Source, Chunk]]]:
        """While it follows, a batch comes every moment, if only an empty one."""
        was_over = False
        while True:
            yield from self._catch_up()
            # What was written before the job was seen to be over has now been read.
            is_last = not follow or (was_over and self._is_over())
            if is_last and not self._awaits_last_write():
                return
            has_ended = all(source.has_ended for source in self.sources.values())
            time.sleep(max(_PAUSE, len(self.sources) / _PAGES_PER_SECOND))
            if has_ended or is_last or time.monotonic() >= self._next_search:
                self.found = self.found.reread()
                self._search()
            was_over = self._is_over()

    def _catch_up(self) -> Iterator[list[tuple[Source, Chunk]]]:
        """Up to where each node is now."""
        sources = list(self.sources.values())
        self._fetch([source for source in sources if not source.has_ended], extends=True)
        yield merge.ready(sources)
        while any(source.is_behind or source.queue for source in sources):
            self._fetch(
                [source for source in sources if source.is_behind and not source.queue], extends=False
            )
            yield merge.ready(sources)

    def _fetch(self, sources: list[Source], *, extends: bool) -> None:
        size = min(max(_ALL_PAGES // max(len(self.sources), 1), chunks.LEAST_PAGE), LARGEST_PAGE)
        to_ask = []
        for source in sources:
            page = files.read(source.folder, source.offset, size, self._rank) if source.folder else None
            if page and page.next > source.offset:
                source.take(page, extends=extends)
                if source.is_behind or source.has_ended:
                    continue
            to_ask.append(source)
        silent = set(to_ask)
        for source, page in self._nodes.read(to_ask, size):
            source.take(page, extends=extends)
            silent.discard(source)
        for source in silent:
            source.give_up()
        self._nodes.release([source.node_id for source in sources if source.has_ended])

    def _search(self) -> None:
        """For nodes, in the record and at the store."""
        run, launcher = self.found.run, self.launcher
        entries = run.nodes if run else []
        hosts = {node.entry.view.id: node.entry.view.host for node in entries}
        for keeper in (node for node in entries if node.entry.is_detached):
            folder = keeper.stem + archive.OUTPUT
            for node_id in filter(lambda name: os.path.isdir(f"{folder}/{name}"), archive.names(folder)):
                source = self.sources.setdefault(node_id, Source(node_id, hosts.get(node_id, "")))
                source.folder, source.has_spoken = os.path.join(folder, node_id), True
        # A detached launcher has all of the output, at offsets of its own.
        if not (launcher and launcher.entry.is_detached) and (
            not run or self.is_running or self._nodes.client
        ):
            self._nodes.find(self.found)
        for node_id, host in self._nodes.hosts.items():
            source = self.sources.setdefault(node_id, Source(node_id))
            source.host = source.host or host
        self._dead = {node.entry.view.id for node in entries if node.entry.process.is_alive() is False}
        self._next_search = time.monotonic() + max(_SEARCH_PERIOD, len(self.sources) / _RECORDS_PER_SECOND)

    def _is_over(self) -> bool:
        return not self.is_running and not any(map(self._nodes.answers, self.sources.keys() - self._dead))

    def _awaits_last_write(self) -> bool:
        is_open = any(source.folder and not source.has_ended for source in self.sources.values())
        return (is_open or not self.sources) and any(
            node.entry.is_detached
            and node.entry.exit_code is not None
            and node.entry.view.id not in self._dead
            and 0 <= self.found.now - node.written < _LAST_WRITE
            for node in (self.found.run.nodes if self.found.run else ())
        )
