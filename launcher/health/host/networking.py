"""This host's name, and the interfaces that the ranks would use."""

from __future__ import annotations

import ipaddress
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as LookupTimeout

from dlaunch.collectives import network
from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.probes import Reading
from dlaunch.launcher.health.host.report import Setting

_SLOW_LOOKUP = 2.0
# Each variable that names interfaces, and the devices on which no job gets past a wrong one.
_NAMING = {
    "GLOO_SOCKET_IFNAME": "cpu",
    "NCCL_SOCKET_IFNAME": "gpu",
    "BKCL_SOCKET_IFNAME": "xpu",
    "CCL_KVS_IFACE": "xpu",
    "TP_SOCKET_IFNAME": None,
    "FI_TCP_IFACE": None,
}


def name_resolution(setting: Setting) -> Reading:
    name, pool = socket.gethostname(), ThreadPoolExecutor(2)
    lookups = pool.map(_resolved, (name, "localhost"), timeout=_SLOW_LOOKUP)
    pool.shutdown(wait=False)  # a resolver can take half a minute to give up
    try:
        addresses, loopback = lookups
    except LookupTimeout:
        detail = (
            f"looking up {name} takes over {formatting.duration(_SLOW_LOOKUP)}, which delays libraries' start"
        )
        fix = f"mend the servers in /etc/resolv.conf, or: {_listing('127.0.1.1', name)}"
        return Reading("warn", detail, fix)
    if not loopback:
        return Reading("warn", "localhost does not resolve", _listing("127.0.0.1", "localhost"))
    if not addresses:
        return Reading("ok", f"{name} does not resolve, which does no harm: ranks are given addresses")
    return Reading("ok", f"{name} is {formatting.some(addresses, limit=2)}")


def _resolved(name: str) -> list[str]:
    try:
        return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(name, None)))
    except (OSError, UnicodeError):
        return []


def _listing(address: str, name: str) -> str:
    return f"echo '{address} {name}' | sudo tee -a /etc/hosts"


def interfaces(setting: Setting) -> Reading:
    import psutil

    states = psutil.net_if_stats()
    up = {
        name: addresses
        for name, addresses in network.interface_addresses().items()
        if addresses and (state := states.get(name.partition(":")[0])) and state.isup
    }
    if not any(_parsed(address).is_loopback for addresses in up.values() for address in addresses):
        return Reading("fail", "the loopback interface is down", "sudo ip link set lo up")
    usable = formatting.some(list(up))
    for variable in sorted(_NAMING, key=lambda variable: _NAMING[variable] != setting.device):
        if (value := os.environ.get(variable)) and not _names_any(variable, value, list(up)):
            return Reading(
                "fail" if _NAMING[variable] == setting.device else "warn",
                f"{variable}={value} names no interface that is up and has an address; those are {usable}",
                f"unset {variable}, and dlaunch chooses the interface",
            )
    if not setting.address:
        return Reading("ok", f"up: {usable}")
    ours = _parsed(setting.address)
    name = next((name for name in up if ours in map(_parsed, up[name])), None)
    if ours.is_loopback and not name:
        return Reading("ok", f"{setting.address} is on the loopback interface")
    if not name:
        return Reading(
            "warn",
            f"this node advertises {setting.address}, which is on none of its working interfaces ({usable})",
            "see `ip -brief address`; in a container, use the host's network: docker run --network host",
        )
    state = states[name.partition(":")[0]]
    speed = f", {state.speed} Mbit/s" if state.speed else ""
    return Reading("ok", f"{setting.address} is on {name} (MTU {state.mtu}{speed})")


def _parsed(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(address.partition("%")[0])


def _names_any(variable: str, value: str, names: list[str]) -> bool:
    if not variable.startswith(("NCCL", "BKCL")):
        return all(entry in names for entry in value.split(","))
    # Prefixes; after "=" whole names; after "^" those to leave out.
    excludes, exact = value.startswith("^"), value.lstrip("^").startswith("=")
    entries = tuple(entry.partition(":")[0] for entry in value.lstrip("^=").split(","))
    return any((name in entries if exact else name.startswith(entries)) != excludes for name in names)
