"""`--endpoints`: whether this host can connect to plain TCP listeners. Nothing is sent to them."""

from __future__ import annotations

import functools
import socket
import time
from collections.abc import Sequence

from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.formatting import duration
from dlaunch.launcher.health.findings import Check, Fault, Findings
from dlaunch.launcher.health.links.prober import TIMEOUT, why_not_connected
from dlaunch.launcher.health.links.speed import delay
from dlaunch.store.address import join_host_port, split_host_port
from dlaunch.store.errors import StoreError
from dlaunch.store.retry import BlockingCall, Deadline

_AT_ONCE = 256
_ADDRESSES_TO_WAIT_FOR = 2  # a name often has one of each family
_FIXES: dict[Fault, str] = {
    "unresolved": "Check the spelling of {host}, or add it to DNS or /etc/hosts.",
    "refused": "Start the service on {host}, and check with `ss -ltn` that it listens there on {port}.",
    "no-route": "Check that {host} is up, and that `ip route` here shows a way to it.",
    "silent": "Check that {host} is up, and that its firewall lets this host reach TCP port {port}.",
    "other": "Check the address {host}, and this host's network settings.",
}


def parse_endpoints(text: str) -> list[tuple[str, int]]:
    endpoints = []
    for word in filter(None, map(str.strip, text.split(","))):
        try:
            host, port = split_host_port(word)
        except StoreError as error:
            raise RequestError(f"--endpoints: {error}") from None
        if port == 0:
            raise RequestError(
                f"--endpoints: bad address {word!r}: nobody can connect to port 0; name a port"
            )
        endpoints.append((host, port))
    if not endpoints:
        raise RequestError("--endpoints names no endpoint; expected HOST:PORT,HOST:PORT")
    return list(dict.fromkeys(endpoints))


def probe_endpoints(endpoints: Sequence[tuple[str, int]], timeout: float = TIMEOUT) -> Findings:
    """Each endpoint stands as a host, named HOST:PORT."""
    start = time.monotonic()
    checks = []
    for first in range(0, len(endpoints), _AT_ONCE):
        checks += _probe_together(endpoints[first : first + _AT_ONCE], timeout)
    return Findings(
        [check.host for check in checks],
        checks,
        bad_nodes=[check.host for check in checks if check.status == "fail"],
        seconds=time.monotonic() - start,
    )


def _probe_together(endpoints: Sequence[tuple[str, int]], timeout: float) -> list[Check]:
    calls = [BlockingCall(functools.partial(_probe, *endpoint, timeout)) for endpoint in endpoints]
    limit = (_ADDRESSES_TO_WAIT_FOR + 0.5) * timeout
    deadline, why = Deadline(limit), f"no answer in {duration(limit)}, from it or from the name server"
    return [
        call.result() if call.wait(deadline.left) else _failure(*endpoint, "silent", why)
        for endpoint, call in zip(endpoints, calls, strict=True)
    ]


def _probe(host: str, port: int, timeout: float) -> Check:
    try:
        latency = _connect(host, port, timeout)
    except (OSError, UnicodeError) as error:
        return _failure(host, port, *why_not_connected(error, timeout))
    return Check("endpoint", join_host_port(host, port), "ok", f"connected in {delay(latency)}")


def _connect(host: str, port: int, timeout: float) -> float:
    """Seconds that the handshake took, without the name look-up."""
    errors = []
    for family, kind, protocol, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind, protocol) as connection:
                connection.settimeout(timeout)
                start = time.monotonic()
                connection.connect(address)
                # Dialling a free local port can connect the socket to itself.
                if connection.getsockname() == address:
                    raise ConnectionRefusedError
                return time.monotonic() - start
        except OSError as error:
            errors.append(error)
    # A refusal says more than the lack of a route for the other address family.
    raise min(errors, key=lambda error: why_not_connected(error, timeout)[0] in ("no-route", "other"))


def _failure(host: str, port: int, fault: Fault, why: str) -> Check:
    return Check(
        "endpoint", join_host_port(host, port), "fail", why, _FIXES[fault].format(host=host, port=port)
    )
