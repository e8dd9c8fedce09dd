"""Addresses and listeners: what a name stands for, whether that is this machine, and room for sockets."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import resource
import socket

LOOPBACK = "127.0.0.1"
_MOST_FILES = 1 << 20


def resolve(host: str) -> list[str]:
    """Empty if the name is unknown."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(where[0]) for *_, where in found))


@functools.lru_cache(maxsize=64)  # a store asks about its own for every client
def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(host: str) -> str | None:
    """The address of this machine that `host` stands for, if any. Names prove nothing: they have aliases."""
    return next(filter(_is_ours, resolve(host)), None)


def _is_ours(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            # With ip_nonlocal_bind any address can be bound, but only ours can be a source. Nothing is sent.
            probe.connect((address, 9))
    except OSError:
        return False
    return True


def source_for(address: str) -> str | None:
    """The address of this machine from which it would reach that one. Nothing is sent."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def listen(host: str, port: int) -> socket.socket:
    """An empty `host` means every address, of both families where the system has both."""
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_file_limit(more: int = _MOST_FILES) -> None:
    """To the hard limit. macOS refuses its own, which is "unlimited"; there, by `more`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, soft + more):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
