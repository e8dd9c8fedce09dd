"""The legacy bootstrap's first step: wait until endpoints accept connections."""

from __future__ import annotations

import socket
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dlaunch.collectives.arguments import seconds
from dlaunch.collectives.bootstrap.unified import abridged
from dlaunch.collectives.errors import BootstrapTimeout, UsageError
from dlaunch.collectives.flags import unified_comm
from dlaunch.store.address import split_host_port
from dlaunch.store.retry import Deadline, backoff

_SHORTEST_PROBE, _LONGEST_PROBE = 0.2, 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_PROBES_AT_ONCE = 32
_FIRST_NOTICE = 10.0


def wait_server_ready(endpoints: Iterable[str], timeout: float = 600.0) -> None:
    """Wait until every "host:port" accepts a connection, or raise a TimeoutError that lists the rest.

    Under FLAGS_dynamic_static_unified_comm, the default, there is nothing to wait for: it returns at once.
    """
    if isinstance(endpoints, str) or not isinstance(endpoints, Iterable):
        raise UsageError(f'endpoints must be a list of "host:port" strings, not {endpoints!r}')
    timeout = seconds(timeout, "timeout")
    if not unified_comm():
        probe_until_ready(endpoints, timeout)


def probe_until_ready(endpoints: Iterable[str], timeout: float) -> None:
    waiting = {endpoint: _address(endpoint) for endpoint in endpoints}
    deadline, last_probe = Deadline(timeout), Deadline(timeout + _SHORTEST_PROBE)
    pauses, next_notice = backoff(_FIRST_PAUSE, _LONGEST_PAUSE), _FIRST_NOTICE

    def accepts(address: tuple[str, int]) -> bool:
        if not (limit := min(last_probe.left, _LONGEST_PROBE)):
            return False
        with suppress(OSError), socket.create_connection(address, limit) as connection:
            # Dialling a free local port can connect the socket to itself.
            return bool(connection.getsockname() != connection.getpeername())
        return False

    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        while True:
            answers = zip(waiting.items(), pool.map(accepts, waiting.values()), strict=True)
            waiting = {endpoint: address for (endpoint, address), ready in answers if not ready}
            if not waiting:
                return
            if not deadline.left:
                message = f"not ready after {timeout:g} s: {abridged(list(waiting))}"
                raise BootstrapTimeout(message, list(waiting))
            if (waited := timeout - deadline.left) >= next_notice:
                print(f"dlaunch: not ready after {waited:.0f} s: {abridged(list(waiting))}", file=sys.stderr)
                next_notice *= 2
            time.sleep(min(next(pauses), deadline.left))


def _address(endpoint: str) -> tuple[str, int]:
    if not isinstance(endpoint, str):
        raise UsageError(f'an endpoint must be a "host:port" string, not {endpoint!r}')
    return split_host_port(endpoint)
