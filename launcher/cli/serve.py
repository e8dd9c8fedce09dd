"""`dlaunch store serve`: the TCP store by itself, so that it outlives every node of a job."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import re
import signal
import socket
import sys

import click

from dlaunch.launcher.cli.options import Parsed, option
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_USAGE, RequestError
from dlaunch.launcher.rendezvous.wire import FILE_LIMIT_KEY
from dlaunch.store import formatting, limits, net
from dlaunch.store.address import DEFAULT_PORT, join_host_port, split_host_port
from dlaunch.store.errors import DlaunchError, StoreError
from dlaunch.store.serve import serve
from dlaunch.store.token import find_token

_ABOUT = """Serve the TCP store until TERM or INT. The first line of output is its URL.

Jobs use it with --store URL, the same token, and a --job-id of their own.
"""
_STOPS = (signal.SIGTERM, signal.SIGINT)
_EVERY_ADDRESS = "::"
_SHIFTS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


def command() -> click.Command:
    parameters: list[click.Parameter] = [
        option(
            "--listen",
            type=Parsed("address", _parse_listen),
            metavar="HOST:PORT",
            default=f":{DEFAULT_PORT}",
            show_default=True,
            help="Without HOST, every address. Port 0 picks a free one.",
        ),
        option("--token-file", metavar="FILE", help="The store's secret; or set DLAUNCH_TOKEN."),
        option("--no-auth", is_flag=True, help="Let anyone who reaches the store use it."),
        option(
            "--memory-limit",
            type=Parsed("size", _parse_size),
            metavar="SIZE",
            default=formatting.size(limits.MEMORY_BYTES),
            show_default=True,
            help="Refuse to hold more than this.",
        ),
    ]
    subcommand = click.Command("serve", callback=_serve, params=parameters, help=_ABOUT)
    return click.Group("store", [subcommand], help="The store through which nodes meet.")


def _parse_listen(text: str) -> tuple[str, int]:
    try:
        return split_host_port(f"[{_EVERY_ADDRESS}]{text}" if text.startswith(":") else text, DEFAULT_PORT)
    except StoreError:
        raise ValueError("HOST:PORT, [IPV6]:PORT or :PORT, with a port up to 65535") from None


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower())
    if not match or (size := int(float(match[1]) * (1 << _SHIFTS[match[2] or ""]))) < 1 << 20:
        raise ValueError("a size such as 512M or 4GiB, of at least 1M")
    return size


def _serve(listen: tuple[str, int], token_file: str | None, no_auth: bool, memory_limit: int) -> None:
    # Held until they have handlers: whoever has read the URL may stop us at once.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        if no_auth and token_file:
            raise RequestError("--no-auth and --token-file contradict each other; give only one")
        token = "" if no_auth else find_token(token_file, create=True) or ""
        listener, host = _open(*listen)
    except DlaunchError as error:
        print(f"dlaunch: {error}", file=sys.stderr)
        sys.exit(EXIT_LAUNCHER if isinstance(error, _CannotListen) else EXIT_USAGE)
    net.raise_file_limit()  # each agent holds a few connections, and the usual limit is 1,024
    facts = {FILE_LIMIT_KEY: b"%d" % net.file_limit()}
    with contextlib.closing(serve(token, listener, initial=facts, memory_limit=memory_limit)) as server:
        for number in _STOPS:
            signal.signal(number, lambda *_: sys.exit(0))
        print(f"tcp://{join_host_port(host, server.port)}", flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        server.wait()
    sys.exit(EXIT_LAUNCHER)  # its thread has printed why


class _CannotListen(DlaunchError):
    pass


def _open(host: str, port: int) -> tuple[socket.socket, str]:
    """The listener, and the host to name in its URL."""
    if not (address := next(iter(net.resolve(host)), "")):
        raise RequestError(f"--listen: cannot resolve {host!r}; use an address of this machine")
    found = ipaddress.ip_address(address)
    if "%" in host:
        address = host
    elif host == "localhost":
        address = "127.0.0.1"
    elif found.is_loopback and host == socket.gethostname():  # which to other hosts means another address
        address = _EVERY_ADDRESS
    try:
        listener = net.listen("" if address == _EVERY_ADDRESS else address, port)
    except OSError as error:
        cause = {
            errno.EADDRINUSE: "the port is taken; choose another, or 0 for any free one",
            errno.EADDRNOTAVAIL: "that is not an address of this machine",
            errno.EACCES: "the port is reserved for root; choose one from 1024 up",
        }.get(error.errno or 0, error.strerror)
        raise _CannotListen(f"cannot listen on {join_host_port(host, port)}: {cause}") from None
    return listener, _own_name(listener.family) if found.is_unspecified else host


def _own_name(family: socket.AddressFamily) -> str:
    """Our name lets each client pick the address that suits it. If nobody knows the name, an address."""
    name = socket.gethostname()
    with contextlib.suppress(OSError, UnicodeError):
        socket.getaddrinfo(name, None, family if family == socket.AF_INET else socket.AF_UNSPEC)
        return name
    import psutil

    interfaces = psutil.net_if_addrs().values()
    addresses = (
        entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET
    )
    return next((address for address in addresses if not address.startswith("127.")), "127.0.0.1")
