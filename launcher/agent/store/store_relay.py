"""One attempt's relay of the store. It is imported and started only when a rank calls.

It has a thread of its own, so that neither a slow store nor a busy rank holds up the agent.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from dlaunch.launcher.tasks import Inbox
from dlaunch.store import net
from dlaunch.store.token import new_token

if TYPE_CHECKING:
    from dlaunch.store.relay.relay import Relay


class StoreRelay:
    def __init__(
        self, url: str, store_token: str, on_error: Callable[[Exception], None], *, has_other_nodes: bool
    ) -> None:
        self._url, self._store_token, self._has_other_nodes = url, store_token, has_other_nodes
        self._on_error = on_error
        # Its own, since a job on Redis has none, and the relay acts with the job's login.
        self.token = new_token()
        self._listener = net.listen(net.LOOPBACK, 0)
        self.port: int = self._listener.getsockname()[1]
        self._work: Inbox[Callable[[Relay], None]] = Inbox()
        self._has_started = self._is_closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener, self._start)

    def run(self, work: Callable[[Relay], None]) -> None:
        """On the relay's thread, in order."""
        self._start()
        self._work.post(work)

    def to_agent(self, call: Callable[[], None]) -> None:
        """From the relay's thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(call)

    def close(self) -> None:
        if self._has_started:
            self._work.post(self._stop)
        else:
            self._has_started = True
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self._loop.remove_reader(self._listener)
            net.raise_file_limit()  # each thread of a rank may have a connection
            threading.Thread(target=self._run, name="dlaunch-relay", daemon=True).start()

    def _stop(self, _: Relay) -> None:
        self._is_closed = True

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except Exception as error:
            self._report(error)

    async def _serve(self) -> None:
        from dlaunch.store.relay.relay import Relay
        from dlaunch.store.relay.server import RelayServer

        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._report(context.get("exception") or RuntimeError(context["message"]))
        )
        relay = Relay(self._url, self._store_token, has_other_nodes=self._has_other_nodes)
        with contextlib.closing(relay), contextlib.closing(RelayServer(relay, self._listener, self.token)):
            while not self._is_closed:
                if work := await self._work.get():
                    work(relay)

    def _report(self, error: Exception) -> None:
        if not self._is_closed:
            self.to_agent(lambda: self._on_error(error))
