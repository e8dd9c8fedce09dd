"""Keeps this node's record while the agent runs. Nothing here blocks the agent or raises into it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import threading
import time
from typing import Any

from dlaunch.launcher import codec
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.record import archive, retention
from dlaunch.launcher.record.entry import Entry, Note, Process, Secret
from dlaunch.store.address import StoreAddress

NODE_BYTES, RUN_BYTES, LEAST_NODE_BYTES = 256 << 10, 8 << 20, 8 << 10
_NOTES, _LINES, _LINE_WIDTH = 20, 20, 500
_PERIOD = 10.0
_WRITES_PER_SECOND = 20  # by a whole job, to spare a shared home
_PATIENCE = 1.0


class Recorder:
    def __init__(self, config: JobConfig, node_id: str, host: str) -> None:
        nodes = config.rendezvous.max_nodes
        self.hint = ""  # how to see the record, once there is one
        self._limit = max(LEAST_NODE_BYTES, min(NODE_BYTES, RUN_BYTES // nodes))
        self._node_id, self._began = node_id, time.monotonic()
        self._secret = Secret(
            config.store.url or "", config.store.token, control_key=config.store.control_key
        )
        self._secret_written: Secret | None = None
        # The agent replaces the entry and the writer reads it, so they need no lock.
        self._entry = Entry(
            config.job_id,
            os.path.basename(config.program.target),
            Process.current(),
            NodeView(node_id, host, -1, "starting"),
            period=max(_PERIOD, nodes / _WRITES_PER_SECOND),
            store=_public(self._secret.url),
        )
        self._urgent, self._finished = threading.Event(), threading.Event()
        with contextlib.suppress(RuntimeError):  # at the limit of threads
            threading.Thread(target=self._keep_writing, name="record", daemon=True).start()

    def connected(self, store_url: str) -> None:
        if store_url != self._secret.url:
            self._secret = dataclasses.replace(self._secret, url=store_url)
            self._change(store=_public(store_url))

    def update(self, view: NodeView, output: dict[int, list[str]]) -> None:
        """Between attempts there are no ranks, and the last ones' state and output stay."""
        before = self._entry
        ranks = [dataclasses.replace(rank, stack=[]) for rank in view.ranks] or before.view.ranks
        lines = {str(rank): [line[:_LINE_WIDTH] for line in last[-_LINES:]] for rank, last in output.items()}
        view = dataclasses.replace(view, ranks=ranks)
        self._entry = dataclasses.replace(before, view=view, output=lines or before.output)
        if before.period == _PERIOD or view.attempt != before.view.attempt:
            self._urgent.set()

    def note(self, text: str) -> None:
        self._change(notes=[*self._entry.notes, Note(time.monotonic() - self._began, text)][-_NOTES:])

    def finish(self, outcome: Outcome, text: str) -> None:
        self._change(exit_code=outcome.exit_code, verdict=text)
        self._finished.wait(_PATIENCE)

    def _change(self, **fields: Any) -> None:
        self._entry = dataclasses.replace(self._entry, **fields)
        self._urgent.set()

    def _keep_writing(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the agent's
        while True:
            self._urgent.clear()
            entry = self._entry
            with contextlib.suppress(OSError):  # a full or absent home may be back for the next write
                self._write(entry)
            if entry.exit_code is not None:
                self._finished.set()
                return
            self._urgent.wait(entry.period * 1.1)  # an update that is on time comes first

    def _write(self, entry: Entry) -> None:
        root = archive.location()
        stem = os.path.join(archive.make_folder(root, entry.job_id), self._node_id)
        is_first, has_ended, secret = not self.hint, entry.exit_code is not None, self._secret
        try:
            entry = dataclasses.replace(entry, elapsed=time.monotonic() - self._began)
            archive.write(stem + archive.RECORD, entry.encode(self._limit))
        finally:
            if has_ended:
                archive.remove(stem + archive.SECRET)
        self.hint = f"dlaunch status {entry.job_id}"
        if not has_ended and (secret != self._secret_written or not os.path.exists(stem + archive.SECRET)):
            archive.write(stem + archive.SECRET, codec.dumps(secret))
            self._secret_written = secret
        if is_first:
            retention.sweep_in_turn(root, os.stat(stem + archive.RECORD).st_mtime)


def _public(url: str) -> str:
    return str(StoreAddress.parse(url)) if url else ""
