"""What Linux tells of this machine's TCP connections, and a way to try a port unnoticed by its server."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Iterable

from dlaunch.launcher.frozen import dataclass
from dlaunch.store.connection import await_writable

ESTABLISHED, SYN_SENT, LISTEN = 1, 2, 10
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@dataclass(frozen=True)
class Connection:
    state: int
    address: str
    port: int
    remote_address: str
    remote_port: int
    queued: int  # of a listener: connections that it has not accepted yet
    inode: int

    def accepts_at(self, address: str) -> bool:
        """A listener with a queue may be dropping connections itself."""
        anywhere = ("::",) if ":" in address else ("::", "0.0.0.0")
        return self.state == LISTEN and not self.queued and self.address in (address, *anywhere)


def setbacks() -> int:
    """Rises whenever a connection is refused, or its first packet must be sent again. It is cheap to read."""
    total = 0
    for file, name in (("snmp", "AttemptFails"), ("netstat", "TCPSynRetrans")):
        lines = [line.split() for line in _lines(file)]
        for names, values in zip(lines[::2], lines[1::2], strict=False):
            total += int(dict(zip(names, values, strict=False)).get(name, 0))
    return total


def table() -> list[Connection]:
    rows = (line.split() for file in ("tcp", "tcp6") for line in _lines(file)[1:])
    return [
        Connection(int(row[3], 16), *_end(row[1]), *_end(row[2]), int(row[4][9:], 16), int(row[9]))
        for row in rows
    ]


def of_family(pid: int, connections: Iterable[Connection]) -> list[Connection]:
    """Those of a process and its descendants."""
    import psutil

    sockets = set()
    with contextlib.suppress(psutil.Error):
        for member in (pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))):
            with contextlib.suppress(OSError), os.scandir(f"/proc/{member}/fd") as descriptors:
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        sockets.add(os.readlink(descriptor.path))
    return [each for each in connections if f"socket:[{each.inode}]" in sockets]


def listens(pids: Iterable[int], address: str, port: int) -> bool:
    """Whether one of these processes, or a descendant, takes connections there."""
    found = [each for each in table() if each.port == port and each.accepts_at(address)]
    return bool(found) and any(of_family(pid, found) for pid in pids)


def obstacle(address: str, port: int, timeout: float) -> str:
    """Why no connection comes about; empty if one does, or if the fault is this process's own.

    The handshake's last packet is held back and a reset sent in its place, so the server accepts nothing.
    """
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)  # type: ignore[attr-defined, unused-ignore]
            if (status := sock.connect_ex((address, port))) == errno.EINPROGRESS:
                await_writable(sock, time.monotonic() + timeout)
                status = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    except OSError as error:
        return "no answer" if error.errno == errno.ETIMEDOUT else ""
    rejections = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EACCES, errno.EPERM)
    return os.strerror(status).lower() if status in rejections else ""


def free_ports() -> tuple[int, int]:
    """The range from which the kernel picks."""
    with contextlib.suppress(OSError), open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        first, last = map(int, file.read().split())
        return first, last
    return 32768, 60999


def _lines(name: str) -> list[str]:
    try:
        with open(f"/proc/net/{name}") as file:
            return file.readlines()
    except OSError:
        return []


def _end(text: str) -> tuple[str, int]:
    """The address is in words of four bytes, each in the machine's order."""
    words, _, port = text.partition(":")
    packed = b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address), int(port, 16)
