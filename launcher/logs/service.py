"""Where the copy of the output goes.

Process                  | Not detached | Detached
-------------------------|--------------|--------------------------------------------------
A node                   | Memory       | Memory and its home
A node started over ssh  | Memory       | Memory and its launcher, whose home may be another
That launcher            | Nowhere      | Its home, each node's apart
"""

from __future__ import annotations

import binascii
import dataclasses
import os
from typing import TYPE_CHECKING

from dlaunch.launcher import events
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.buffer import Buffer
from dlaunch.launcher.logs.capture import Capture
from dlaunch.launcher.logs.chunks import Chunk
from dlaunch.launcher.output.console import STDERR, STDOUT, Console
from dlaunch.launcher.output.reporter import describe_start
from dlaunch.launcher.record import archive
from dlaunch.launcher.tasks import in_thread

if TYPE_CHECKING:
    from dlaunch.launcher.config.job import JobConfig
    from dlaunch.launcher.logs.server import PageServer
    from dlaunch.launcher.record.recorder import Recorder
    from dlaunch.launcher.rendezvous.queries import Query
    from dlaunch.store import Store


class _Detached:
    """What the process that the user has detached does besides."""

    def __init__(self, job_id: str, own_id: str, console: Console, recorder: Recorder | None) -> None:
        from dlaunch.launcher.logs.detach import StartAnnouncer
        from dlaunch.launcher.logs.files import OutputWriter

        folder = os.path.join(archive.location(), job_id, own_id + archive.OUTPUT)
        self.writer = OutputWriter(folder, lambda text: console.call_from_thread(console.say, text))
        self.announcer = StartAnnouncer(job_id, folder, console, recorder)

    async def close(self) -> None:
        await in_thread(self.writer.close)
        await self.announcer.close()


class NodeLogs:
    """A subscriber, after the one that speaks to the user."""

    def __init__(
        self,
        config: JobConfig,
        node_id: str,
        console: Console,
        recorder: Recorder | None,
        publish: events.Subscriber,
        *,
        has_launcher: bool,
    ) -> None:
        self._node_id, self._publish, self._has_launcher = node_id, publish, has_launcher
        self._relays = config.detach and has_launcher
        self._buffer, self._detached, self._folder = Buffer(), None, ""
        if config.detach and not has_launcher:
            self._detached = _Detached(config.job_id, node_id, console, recorder)
            self._detached.writer.add(node_id, self._buffer)
            self._folder = os.path.join(self._detached.writer.folder, node_id)
        self._control_key = config.store.control_key
        self._server: PageServer | None = None  # few jobs are ever asked
        shares_logs = "${run}" not in config.output.log_path
        self._capture = console.copy = Capture(
            self._keep, publish, is_only=config.detach, shares_logs=shares_logs
        )

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Joined):
            self._capture.begin_attempt(event.attempt)
        elif isinstance(event, events.Sampled) and self._server:
            self._server.forget_the_silent()
        elif self._has_launcher and (text := _as_launcher_says(event)):
            self._capture.say(text)
        if self._detached:
            self._detached.announcer(event)

    async def close(self) -> None:
        self._keep(self._capture.stamp(chunks.IS_LAST))
        if self._detached:
            await self._detached.close()
        if self._server:
            await self._server.wait_for_readers()

    async def answer(self, store: Store, query: Query) -> None:
        from dlaunch.launcher.logs.server import PageServer

        self._server = self._server or PageServer(
            self._node_id, self._control_key, self._buffer, self._folder
        )
        await self._server.answer(store, query)

    def _keep(self, chunk: Chunk) -> None:
        self._buffer.append(chunk)
        if self._detached:
            self._detached.writer.wake()
        elif self._relays and not chunk.flags & (chunks.IS_OWN | chunks.IS_LAST):
            stream = STDERR if chunk.flags & chunks.IS_STDERR else STDOUT
            self._publish(events.Output(self._node_id, stream, binascii.b2a_base64(chunk.encode()).decode()))


def _as_launcher_says(event: events.Event) -> str:
    match event:
        case events.Notice(text) | events.Stalled(text) | events.Slowed(text) | events.RankRestarted(text):
            return text
        case events.AttemptStarted():
            return describe_start(dataclasses.replace(event, node_rank=None))
        case events.AttemptFailed(outcome):
            return verdict.of_attempt(outcome, after_output=True)
        case events.JobEnded(job_id, outcome):
            return verdict.of_job(job_id, outcome, after_output=True)
    return ""


class LauncherLogs:
    """Of a detached job on listed hosts. A subscriber, after the one that speaks to the user."""

    def __init__(self, job_id: str, launch_id: str, console: Console, recorder: Recorder | None) -> None:
        self._detached = _Detached(job_id, launch_id, console, recorder)
        self._buffers: dict[str, Buffer] = {}
        self._capture = console.copy = Capture(
            lambda chunk: self._keep(launch_id, chunk), lambda _: None, is_only=False, shares_logs=False
        )

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Joined):
            self._capture.begin_attempt(event.attempt)
        elif isinstance(event, events.Output):
            for chunk in chunks.decode(binascii.a2b_base64(event.chunk))[0]:
                self._keep(event.node_id, self._capture.stamp(*chunk[2:]))  # one clock gives the true order
        if not isinstance(event, events.Waiting):  # we speak for more than a spare
            self._detached.announcer(event)

    async def close(self) -> None:
        for node_id in self._buffers:
            self._keep(node_id, self._capture.stamp(chunks.IS_LAST))
        await self._detached.close()

    def _keep(self, node_id: str, chunk: Chunk) -> None:
        if node_id not in self._buffers:
            self._buffers[node_id] = Buffer(recent=0)
            self._detached.writer.add(node_id, self._buffers[node_id])
        self._buffers[node_id].append(chunk)
        self._detached.writer.wake()
