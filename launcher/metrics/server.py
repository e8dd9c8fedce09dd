"""Answers scrapes. The event loop only accepts them and reads the figures; a thread waits for each."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.registry import Collector

from dlaunch.launcher.errors import RequestError
from dlaunch.store import net
from dlaunch.store.address import join_host_port

_MOST_CONNECTIONS = 16
_PATIENCE = 30.0
_ACCEPT_PAUSE = 0.005  # a flood of connections gets a small share of the agent's time
_LAST_PORT = 65535
_ANY_ADDRESS = ("", "::")


class MetricsServer(Collector):
    """Raises RequestError if it cannot listen. `collect` is called on the event loop, for each scrape."""

    def __init__(self, host: str, port: int, collect: Callable[[], list[Metric]]) -> None:
        self._listener = _listen(host, port)
        self._collect, self._loop = collect, asyncio.get_running_loop()
        self._connections: deque[socket.socket] = deque()
        registry = CollectorRegistry()
        registry.register(self)
        self._handler = MetricsHandler.factory(registry)
        self.url = f"http://{join_host_port(*self._listener.getsockname()[:2])}/metrics"

    async def run(self) -> None:
        with self._listener:
            self._listener.setblocking(False)
            while True:
                with contextlib.suppress(OSError, RuntimeError):  # no descriptor or thread is to be had
                    connection, peer = await self._loop.sock_accept(self._listener)
                    self._make_room_for(connection)
                    threading.Thread(
                        target=self._answer, args=(connection, peer), name="metrics", daemon=True
                    ).start()
                await asyncio.sleep(_ACCEPT_PAUSE)

    def _make_room_for(self, connection: socket.socket) -> None:
        """The oldest is ended, so that stuck scrapers neither pile up nor keep others out."""
        self._connections = deque(each for each in self._connections if each.fileno() >= 0)
        if len(self._connections) >= _MOST_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._connections.popleft().shutdown(socket.SHUT_RDWR)
        self._connections.append(connection)

    def _answer(self, connection: socket.socket, peer: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the agent's
        # Whatever goes wrong fails this scrape, which Prometheus reports, and leaves the job's output alone.
        with connection, contextlib.suppress(Exception):
            connection.settimeout(_PATIENCE)
            self._handler(connection, peer, None)

    def collect(self) -> list[Metric]:
        async def on_loop() -> list[Metric]:
            return self._collect()

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result(_PATIENCE)


def _listen(host: str, port: int) -> socket.socket:
    problem = f"--metrics: {os.uname().nodename} cannot listen on {join_host_port(host, port)}"
    if port > _LAST_PORT:
        raise RequestError(f"{problem}: ports end at {_LAST_PORT}, and each node on a host takes the next")
    addresses = [""] if host in _ANY_ADDRESS else net.resolve(host)
    if not addresses:
        raise RequestError(f"{problem}: that name is unknown; give an address, or 0.0.0.0 for all")
    try:
        return net.listen(min(addresses, key=lambda address: ":" in address), port)
    except OSError as error:
        fix = {
            errno.EADDRNOTAVAIL: "give one of its own addresses, or 0.0.0.0 for all",
            errno.EACCES: "choose a port from 1024 up",
        }.get(error.errno or 0, "each node on a host needs a port of its own, and port 0 takes a free one")
        raise RequestError(f"{problem}: {os.strerror(error.errno or 0)}; {fix}") from None
