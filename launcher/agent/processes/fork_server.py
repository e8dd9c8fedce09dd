"""One fork server process, as the agent sees it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable

from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage

_DIED = "the process that holds the imports died"
_IMPORT_PATIENCE = 120.0


class ForkServer:
    def __init__(
        self,
        sock: socket.socket,
        on_message: Callable[[ChildMessage], None],
        on_gone: Callable[[ChildChannel], None],
    ) -> None:
        """`on_message` hears of its ranks."""
        self._on_other_message, self._on_gone = on_message, on_gone
        self.channel = ChildChannel(sock, self._on_message, self._on_closed)
        self.pid = 0
        self._is_standby = False
        self.ready = asyncio.Event()  # or gone
        self.preloaded: list[str] = []
        self.problem = ""
        self.is_problem_for_good = False  # any other server would have it too
        self.stamps: dict[str, str] = {}  # of the files that it has loaded
        self.learned: dict[str, dict[str, str]] = {}  # each import, with the changes that it was checked for
        self._reply: asyncio.Future[ChildMessage] | None = None

    @property
    def is_alive(self) -> bool:
        return self.channel.is_open

    @property
    def is_useful(self) -> bool:
        return self.is_alive and bool(self.preloaded or self.learned)

    def started(self, pid: int) -> None:
        self.pid = pid
        if self._is_standby:
            self.set_standby(True)

    def set_standby(self, is_standby: bool) -> None:
        """A batch process preempts no rank. A nice value could not be taken back, and ranks inherit it."""
        self._is_standby = is_standby
        if sys.platform == "linux" and self.pid and self.is_alive:
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    policy = os.SCHED_BATCH if is_standby else os.SCHED_OTHER
                    os.sched_setscheduler(self.pid, policy, os.sched_param(0))

    async def learn(self, name: str, changes: dict[str, str], **rules: list[str]) -> ChildMessage:
        """It neither forks nor reaps meanwhile, so it must have no ranks. If it is spoiled, it is ended."""
        self._reply = asyncio.get_running_loop().create_future()
        with contextlib.suppress(OSError):  # its channel tells us that it has gone
            channel.send(self.channel.socket, {"do": "learn", "name": name, "changes": changes, **rules})
        await asyncio.wait([self._reply], timeout=_IMPORT_PATIENCE)
        hung: ChildMessage = {"problem": "its import hangs", "spoiled": True}
        reply = self._reply.result() if self._reply.done() else hung
        if reply.get("spoiled"):
            self.end()
        elif not reply.get("problem"):
            self.learned[name] = changes
            self.stamps |= reply.get("stamps", {})
        return reply

    def send_signal(self, signum: int) -> None:
        if self.is_alive and self.pid:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signum)

    def end(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.close()

    def close(self) -> None:
        """It exits when it next reads."""
        self.channel.close()
        self.ready.set()
        if self._reply and not self._reply.done():
            self._reply.set_result({"problem": _DIED, "spoiled": True})

    def _on_message(self, message: ChildMessage) -> None:
        if message["event"] == "ready":
            self.preloaded, self.problem, self.stamps = (
                message["modules"],
                message["problem"],
                message["stamps"],
            )
            self.is_problem_for_good = message.get("for_good", False)
            self.ready.set()
            if message["exits"]:
                self.close()
        elif message["event"] == "learned":
            if self._reply and not self._reply.done():
                self._reply.set_result(message)
        else:
            self._on_other_message(message)

    def _on_closed(self) -> None:
        self.problem = _DIED
        self.close()
        self._on_gone(self.channel)
