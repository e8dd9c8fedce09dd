"""The ways in which a connection fails: how to tell them apart, and what mends each."""

from __future__ import annotations

import errno
import socket

from dlaunch.launcher.formatting import duration
from dlaunch.launcher.health.findings import Fault

_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EADDRNOTAVAIL)
_OPEN_PORTS = "allow TCP between the job's hosts on all ports, since MPI, Gloo and NCCL pick theirs at random"
_FIXES: dict[Fault, str] = {
    "unresolved": "Add the name to DNS or /etc/hosts on {where}.",
    "no-route": "Check `ip route` and `ip link` on {where}, and any firewall rule that rejects packets.",
    "refused": f"Look for a firewall that rejects connections on {{where}}; {_OPEN_PORTS}.",
    "silent": f"Check the firewall, security group and cabling of {{where}}; {_OPEN_PORTS}.",
    "stranger": "Check that no other machine, proxy or NAT answers at the address of {where}.",
    "stalled": "Look for packet loss (`ip -s link`) or an overloaded machine on {where}.",
    "large-packets": "Set the same MTU (`ip link`) on {where} and on every switch port on the way.",
    "other": "Check the network settings and the limit on open files of {where}.",
}


def why_not_connected(error: OSError | UnicodeError, patience: float) -> tuple[Fault, str]:
    if isinstance(error, socket.gaierror | UnicodeError):
        return "unresolved", "the name does not resolve"
    if isinstance(error, TimeoutError):
        return "silent", f"no answer in {duration(patience)}"
    if isinstance(error, ConnectionRefusedError):
        return "refused", "connection refused"
    if isinstance(error, PermissionError):
        return "refused", "forbidden by a local rule"
    if error.errno in _NO_ROUTE:
        return "no-route", "no route"
    return "other", error.strerror or str(error)


def fix_for(fault: Fault | None, where: str) -> str:
    return _FIXES[fault or "other"].format(where=where)
