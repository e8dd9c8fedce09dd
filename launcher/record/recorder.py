"""Keeps a record of the job's events. Nothing here blocks the agent or raises into it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from dlaunch.launcher import codec, events
from dlaunch.launcher.config import redaction
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Outcome
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.record import archive, retention
from dlaunch.launcher.record.entry import Entry, Note, Process, Secret
from dlaunch.launcher.rendezvous.messages import Node
from dlaunch.store.address import StoreAddress

NODE_BYTES, RUN_BYTES, LEAST_NODE_BYTES = 256 << 10, 8 << 20, 8 << 10
_NOTES, _LINES, _LINE_WIDTH = 20, 20, 500
_PERIOD = 10.0
_WRITES_PER_SECOND = 20  # by a whole job, to spare a shared home
_PATIENCE, _FLUSH_PATIENCE = 1.0, 10.0
_LOG_FILES = 8192


class Recorder:
    def __init__(self, entry: Entry, secret: Secret, limit: int, command: Callable[[], list[str]]) -> None:
        self.hint = ""  # how to see the record, once there is one
        self._limit, self._began = limit, time.monotonic()
        self._secret, self._mask_command = secret, command  # on the writer's thread, for start-up's sake
        # The agent replaces the entry and the writer reads it, so they need no lock.
        self._entry = dataclasses.replace(entry, store=_public(secret.url))
        self._urgent, self._finished = threading.Event(), threading.Event()
        self._written = threading.Condition()
        self._written_as_of = 0.0
        with contextlib.suppress(RuntimeError):  # at the limit of threads
            threading.Thread(target=self._keep_writing, name="record", daemon=True).start()

    @classmethod
    def of_node(cls, config: JobConfig, node: Node, launch_id: str = "") -> Recorder:
        nodes, program = config.rendezvous.max_nodes, os.path.basename(config.program.target)
        view, period = NodeView(node.id, node.host, -1, "starting"), max(_PERIOD, nodes / _WRITES_PER_SECOND)
        entry = Entry(config.job_id, program, Process.current(), view, period, launch_id=launch_id)
        return cls(
            dataclasses.replace(entry, is_detached=config.detach and not launch_id),
            Secret(
                config.store.url or "",
                config.store.token,
                control_key=config.store.control_key,
                debug_key=config.store.debug_key,
            ),
            max(LEAST_NODE_BYTES, min(NODE_BYTES, RUN_BYTES // nodes)),
            lambda: redaction.masked_command(config.command_line, config.env.items(), config.store.token),
        )

    @classmethod
    def of_launcher(cls, request: LaunchRequest, launch_id: str) -> Recorder:
        """Of the process that starts the nodes, whose home they may not share."""
        program = os.path.basename(request.command[0] if request.command else request.roles_file or "")
        view = NodeView(launch_id, os.uname().nodename, -1, "starting")
        entry = Entry(request.job_id or "", program, Process.current(), view, _PERIOD, launch_id=launch_id)
        secret = Secret(request.store or "", request.token or "")
        env = [(pair.partition("=")[0], pair.partition("=")[2]) for pair in request.env]
        return cls(
            dataclasses.replace(entry, is_launcher=True, is_detached=request.detach),
            secret,
            NODE_BYTES,
            lambda: redaction.masked_command(request.command_line, env, secret.token),
        )

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.StoreLocated(url, server) if (url, server) != (
                self._secret.url,
                self._entry.server_id,
            ):
                self._secret = dataclasses.replace(self._secret, url=url)
                self._change(store=_public(url), server_id=server)
            case events.Sampled(view, output):
                self._update(view, output)
            case events.AttemptStarted():  # written with the sample that follows
                self._entry = dataclasses.replace(
                    self._entry,
                    world_size=max(event.world_size, self._entry.world_size),
                    nnodes=max(event.nnodes, self._entry.nnodes),
                    roles=list(event.names.worlds),
                )
            case events.LogFile():
                self._entry = dataclasses.replace(self._entry, logs=[*self._entry.logs[-_LOG_FILES:], event])
            case events.AttemptFailed(outcome):
                self._note(verdict.of_attempt(outcome))
            case events.Stalled(text) | events.Slowed(text) | events.RankRestarted(text):
                self._note(text)
            case events.JobEnded(job_id, outcome):
                view = self._entry.view
                view = dataclasses.replace(view, progress=outcome.progress or view.progress)
                self._change(view=view, exit_code=outcome.exit_code, verdict=verdict.of_job(job_id, outcome))

    def with_hint(self, outcome: Outcome) -> Outcome:
        """Where no log file has the ranks' last output, the verdict points to the record."""
        wanted = outcome.cause and not outcome.cause.log and outcome.attempts
        return dataclasses.replace(outcome, record=self.hint) if wanted and self.hint else outcome

    def flush(self) -> None:
        """It blocks until what has been heard so far is written, or cannot be."""
        now = time.monotonic()
        self._urgent.set()
        with self._written:
            self._written.wait_for(lambda: self._written_as_of >= now, _FLUSH_PATIENCE)

    def close(self) -> None:
        """Once the job has ended. It blocks for a moment at most."""
        self._finished.wait(_PATIENCE)

    def _update(self, view: NodeView, output: dict[str, list[str]]) -> None:
        """Between attempts there are no ranks, and the last ones' state and output stay."""
        before = self._entry
        ranks = [dataclasses.replace(rank, stack=[]) for rank in view.ranks] or before.view.ranks
        lines = {rank: [line[:_LINE_WIDTH] for line in last[-_LINES:]] for rank, last in output.items()}
        view = dataclasses.replace(view, ranks=ranks)
        self._entry = dataclasses.replace(before, view=view, output=lines or before.output)
        if self._entry != before and (before.period == _PERIOD or view.attempt != before.view.attempt):
            self._urgent.set()

    def _note(self, text: str) -> None:
        self._change(notes=[*self._entry.notes, Note(time.monotonic() - self._began, text)][-_NOTES:])

    def _change(self, **fields: Any) -> None:
        self._entry = dataclasses.replace(self._entry, **fields)
        self._urgent.set()

    def _keep_writing(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the agent's
        command, folder = self._mask_command(), ""
        with contextlib.suppress(OSError):
            folder = os.getcwd()
        while True:
            self._urgent.clear()
            now, entry = time.monotonic(), dataclasses.replace(self._entry, command=command, folder=folder)
            with contextlib.suppress(OSError):  # a full or absent home may be back for the next write
                self._write(entry)
            with self._written:
                self._written_as_of = now if entry.exit_code is None else math.inf
                self._written.notify_all()
            if entry.exit_code is not None:
                self._finished.set()
                return
            self._urgent.wait(entry.period * 1.1)  # an update that is on time comes first

    def _write(self, entry: Entry) -> None:
        root = archive.location()
        stem = os.path.join(archive.make_folder(root, entry.job_id), entry.view.id)
        is_first, has_ended, secret = not self.hint, entry.exit_code is not None, self._secret
        try:
            entry = dataclasses.replace(entry, elapsed=time.monotonic() - self._began)
            archive.write(stem + archive.RECORD, entry.encode(self._limit))
        finally:
            if has_ended:
                archive.remove(stem + archive.SECRET)
        self.hint = f"dlaunch {'logs' if entry.is_detached else 'status'} {entry.job_id}"
        if not has_ended and archive.read_secret(stem) != secret:
            archive.write(stem + archive.SECRET, codec.dumps(secret))
        if is_first:
            retention.sweep_in_turn(root, os.stat(stem + archive.RECORD).st_mtime)


def _public(url: str) -> str:
    return str(StoreAddress.parse(url)) if url else ""
