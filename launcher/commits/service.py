"""The agent's one way into keeping commits. A job without a State loads nothing else of this package."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.events import Notice, Subscriber
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.commit_messages import CommitOrder, CommitStatus
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store

if TYPE_CHECKING:
    from dlaunch.launcher.commits.holder import CommitHolder
    from dlaunch.launcher.commits.session import CommitSession

# A file system that takes longer to write a node's parts at the end of a job has probably hung.
SAVE_TIMEOUT = 600.0


@dataclass(frozen=True)
class StableCommits:
    """How many this node has taken part in, and the latest."""

    count: int = 0
    serial: int = 0
    step: int = 0
    at: float = 0.0  # by time.monotonic()


def _refuse(sock: socket.socket, reason: str, _: ChildMessage) -> None:
    with contextlib.suppress(OSError):  # it has died, which the supervisor hears of
        channel.send(sock, {"event": "refused", "reason": reason})


class CommitService:
    def __init__(
        self,
        config: JobConfig,
        job_store: Callable[[], Store],
        post: Callable[[CommitStatus | Exception], None],
        publish: Subscriber,
    ) -> None:
        self._config, self._job_store, self._post, self._publish = config, job_store, post, publish
        self._node_tasks, self._attempt_tasks = Tasks(post), Tasks(post)
        self._order = CommitOrder(-1)
        self._assignment: Assignment | None = None
        self._channels: dict[int, ChildChannel] = {}
        self._session: CommitSession | None = None
        self._holder: CommitHolder | None = None
        self.stable = StableCommits()
        if config.rendezvous.state_dir:
            self._get_holder()  # the coordinator must know what is on disk before it begins an attempt

    def _get_holder(self) -> CommitHolder:
        from dlaunch.launcher.commits.holder import CommitHolder

        if self._holder is None:
            self._holder = CommitHolder(
                self._config, self._job_store, self._post, self._publish, self._node_tasks
            )
            self._holder.obey(self._order)
        return self._holder

    async def begin_attempt(self, assignment: Assignment | None) -> Failure | None:
        """No process of the one before is left. A failure says why this one cannot run.

        Without an assignment, no rank here may keep a State.
        """
        if self._session:
            self._session.close()
        for rank_channel in self._channels.values():
            rank_channel.close()
        self._assignment, self._session, self._channels = assignment, None, {}
        try:
            if assignment and (holder := self._holder) and (folder := holder.folder) and not folder.is_locked:
                await in_thread(lambda: folder.lock(assignment.run))
                await holder.rescan()
                if folder.has_news_for(assignment.run, assignment.first_serial):
                    holder.update(outdated=assignment.attempt)
                    await asyncio.Event().wait()  # the coordinator calls this attempt off
        except RequestError as error:
            return Failure("startup", str(error), EXIT_USAGE, os.uname().nodename, retry=False)
        except OSError as error:
            self._publish(Notice(f"warning: cannot keep other jobs out of --state-dir: {error.strerror}"))
        return None

    def attach(self, rank: int, refusal: str = "") -> int:
        """Returns the rank's end. `refusal` says why it can keep no State."""
        ours, theirs = socket.socketpair()
        if earlier := self._channels.get(rank):
            earlier.close()
        hear = (
            functools.partial(_refuse, ours, refusal)
            if refusal
            else functools.partial(self._on_message, rank)
        )
        self._channels[rank] = ChildChannel(ours, hear)
        return theirs.detach()

    @property
    def is_used(self) -> bool:
        return self._session is not None

    def _on_message(self, rank: int, message: ChildMessage) -> None:
        from dlaunch.launcher.commits.session import CommitSession

        assert self._assignment
        self._session = self._session or CommitSession(
            self._get_holder(), self._assignment, self._channels, self._attempt_tasks
        )
        self._session.hear(rank, message)

    def obey(self, order: CommitOrder) -> None:
        self._order = order
        if self._holder:
            secured = self._holder.status.secured
            if secured and secured.commit.serial == order.stable != self.stable.serial:
                count, step = self.stable.count + 1, secured.commit.step
                self.stable = StableCommits(count, order.stable, step, time.monotonic())
            self._holder.obey(order)
        if self._session:
            self._session.obey()

    async def settle(self, *, with_copy: bool) -> None:
        """The ranks have ended. Returns once the coordinator can be told all that this node holds."""
        for rank_channel in self._channels.values():
            rank_channel.drain()
        if self._session:
            await self._session.settle(with_copy=with_copy)
        self._attempt_tasks.cancel()
        if self._holder:
            await self._holder.rescan()

    async def close(self, outcome: Outcome) -> Failure | None:
        """Write what is due to disk. A failure says that it could not be."""
        self._attempt_tasks.cancel()
        if not (self._holder and (folder := self._holder.folder)):
            return None
        if self._assignment and self._channels and self._holder.status.attempt < 0 and outcome.cause is None:
            self._publish(Notice("warning: --state-dir has had no effect: the script made no dlaunch.State"))
        order = self._order
        heard = order.save is not None and order.save.with_copies and order.attempt == outcome.attempts - 1
        await self._holder.finish_saving(without_verdict=not heard and outcome.cause is not None)
        if assignment := self._assignment:
            await in_thread(lambda: folder.unlock(assignment.run))
        error = self._holder.save_error
        return Failure("internal", error, EXIT_LAUNCHER, os.uname().nodename) if error else None
