"""Measures one direction of a link, against the listener at its far end."""

from __future__ import annotations

import contextlib
import errno
import select
import socket
import struct
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from dlaunch.launcher.formatting import duration
from dlaunch.launcher.health.findings import Fault, Link
from dlaunch.launcher.health.links import wire
from dlaunch.launcher.health.links.schedule import Round
from dlaunch.store.address import join_host_port

TIMEOUT = 2.0  # outlasts one lost SYN, which is sent again after a second
_PING_TIME = 0.05
_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.1, 1.0
_ROUND_TRIPS_TO_SPEED_UP = 20
_LARGER_THAN_A_FRAME = 32 << 10
_PROBES_AT_ONCE = 64
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EADDRNOTAVAIL)


def probe_round(
    round_: Round,
    host: str,
    listeners: Mapping[str, tuple[str, int]],
    secret: str,
    timeout: float = TIMEOUT,
) -> list[Link]:
    """Run the probes of a round that start at `host`. `listeners` has each host's address and port."""
    targets = [target for source, target in round_.probes if source == host]

    def run(target: str) -> Link:
        return probe(host, target, listeners[target], secret, bandwidth=round_.bandwidth, timeout=timeout)

    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        return list(pool.map(run, targets))


def probe(
    source: str,
    target: str,
    address: tuple[str, int],
    secret: str,
    *,
    bandwidth: bool = True,
    timeout: float = TIMEOUT,
) -> Link:
    """Whatever the network does, return within four times `timeout` and a second."""

    def broken(fault: Fault, why: str) -> Link:
        return Link(source, target, "broken", detail=f"{why} ({join_host_port(*address)})", fault=fault)

    try:
        connection = socket.create_connection(address, timeout)
    except (OSError, UnicodeError) as error:
        return broken(*why_not_connected(error, timeout))
    with connection:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Discard what is unsent at the end, or it would crawl through a slow link during the next probe.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            deadline = time.monotonic() + timeout
            if not _authenticate(connection, secret, deadline):
                return broken("stranger", "something else answers there")
            latency, offset = _ping(connection, deadline)
            window = min(max(_SHORTEST_WINDOW, _ROUND_TRIPS_TO_SPEED_UP * latency), _LONGEST_WINDOW)
            most = wire.MOST_BYTES if bandwidth else _LARGER_THAN_A_FRAME
            arrived, seconds = _send_bulk(connection, most, window, timeout)
        except TimeoutError:
            return broken("stalled", "connects, then falls silent")
        except OSError:
            return broken("stalled", "connects, then is cut off")
    if not arrived:
        return broken("large-packets", "small packets pass but large ones are lost")
    rate = arrived / seconds if bandwidth and seconds > 0 else None
    return Link(source, target, "ok", latency, rate, clock_offset=offset, clock_error=latency / 2)


def why_not_connected(error: OSError | UnicodeError, timeout: float) -> tuple[Fault, str]:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "unresolved", "the name does not resolve"
    if isinstance(error, TimeoutError):
        return "silent", f"no answer in {duration(timeout)}"
    if isinstance(error, ConnectionRefusedError):
        return "refused", "connection refused"
    if isinstance(error, PermissionError):
        return "refused", "forbidden by a local rule"
    if error.errno in _NO_ROUTE:
        return "no-route", "no route"
    return "other", error.strerror or str(error)


def _authenticate(connection: socket.socket, secret: str, deadline: float) -> bool:
    try:
        if wire.receive(connection, len(wire.GREETING), deadline) != wire.GREETING:
            return False
        connection.sendall(wire.proof(secret, wire.receive(connection, wire.NONCE_SIZE, deadline)))
        return wire.receive(connection, 1, deadline) == wire.YES
    except ConnectionError:
        return False


def _ping(connection: socket.socket, deadline: float) -> tuple[float, float]:
    """The shortest round trip, and the clock offset it shows: the far clock was read during that trip."""
    samples = []
    enough = time.monotonic() + _PING_TIME
    for _ in range(wire.MOST_PINGS):
        start, ours = time.monotonic(), time.time()
        connection.sendall(wire.PING)
        (theirs,) = wire.TIME.unpack(wire.receive(connection, wire.TIME.size, deadline))
        trip = time.monotonic() - start
        samples.append((trip, theirs - ours - trip / 2))
        if time.monotonic() > enough:
            break
    return min(samples)


def _send_bulk(connection: socket.socket, most: int, window: float, timeout: float) -> tuple[int, float]:
    """The receiver does the counting: a sender only sees how fast its own buffer fills."""
    deadline = time.monotonic() + window + 2 * timeout
    connection.sendall(wire.BULK + wire.REQUEST.pack(most, int(window * 1000), int(timeout * 1000)))
    wire.receive(connection, 1, deadline)
    zeros = memoryview(bytes(min(most, wire.CHUNK_SIZE)))
    poller = select.poll()
    poller.register(connection, select.POLLIN | select.POLLOUT)
    connection.setblocking(False)
    while most and (left := deadline - time.monotonic()) > 0:
        if [events for _, events in poller.poll(left * 1000)] != [select.POLLOUT]:
            break
        with contextlib.suppress(BlockingIOError):
            most -= connection.send(zeros[:most])
    arrived, seconds = wire.REPORT.unpack(wire.receive(connection, wire.REPORT.size, deadline))
    return arrived, seconds
