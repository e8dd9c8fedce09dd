"""This host's name, the interfaces and RDMA ports that the ranks would use, and its way to the store."""

from __future__ import annotations

import ipaddress
import os
import socket
import statistics
import time

from dlaunch.collectives import library_settings, network
from dlaunch.collectives.environment import read_kernel_file
from dlaunch.launcher import formatting
from dlaunch.launcher.health.host.checks import CheckResult, Setting
from dlaunch.store import DlaunchError, Store, StoreDenied, StoreError, StoreUnavailable, connect, net
from dlaunch.store.address import StoreAddress
from dlaunch.store.retry import BlockingCall, Deadline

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
_STORE_TIMEOUT = 3.0
_TRIPS = 5
_SLOW_TRIP = 0.5  # agents post once a second


def name_resolution(setting: Setting) -> CheckResult:
    name = socket.gethostname()
    lookups = BlockingCall(lambda: net.resolve(name)), BlockingCall(lambda: net.resolve("localhost"))
    deadline = Deadline(_SLOW_LOOKUP)  # a resolver can take half a minute to give up
    if not all(lookup.wait(deadline.left) for lookup in lookups):
        slow = formatting.duration(_SLOW_LOOKUP)
        fix = f"mend the servers in /etc/resolv.conf, or: {_listing('127.0.1.1', name)}"
        return CheckResult("warn", f"looking up {name} takes over {slow}, which delays libraries' start", fix)
    addresses, loopback = (lookup.result() for lookup in lookups)
    if not loopback:
        return CheckResult("warn", "localhost does not resolve", _listing("127.0.0.1", "localhost"))
    if not addresses:
        return CheckResult("ok", f"{name} does not resolve, which does no harm: ranks are given addresses")
    return CheckResult("ok", f"{name} is {formatting.some(addresses, limit=2)}")


def _listing(address: str, name: str) -> str:
    return f"echo '{address} {name}' | sudo tee -a /etc/hosts"


def interfaces(setting: Setting) -> CheckResult:
    import psutil

    states = psutil.net_if_stats()
    up = {
        name: addresses
        for name, addresses in network.interface_addresses().items()
        if addresses and (state := states.get(name.partition(":")[0])) and state.isup
    }
    if not any(_parsed(address).is_loopback for addresses in up.values() for address in addresses):
        return CheckResult("fail", "the loopback interface is down", "sudo ip link set lo up")
    usable, settings = formatting.some(list(up)), library_settings.with_files(os.environ)
    for variable in sorted(_NAMING, key=lambda variable: _NAMING[variable] != setting.device):
        if (value := settings.get(variable)) and not _names_any(variable, value, list(up)):
            where = "" if variable in os.environ else " in its library's .conf file"
            return CheckResult(
                "fail" if _NAMING[variable] == setting.device else "warn",
                f"{variable}={value} names no interface that is up and has an address; those are {usable}",
                f"unset {variable}{where}, and dlaunch chooses the interface",
            )
    if not setting.address:
        return CheckResult("ok", f"up: {usable}")
    ours = _parsed(setting.address)
    name = next((name for name in up if ours in map(_parsed, up[name])), None)
    if ours.is_loopback and not name:
        return CheckResult("ok", f"{setting.address} is on the loopback interface")
    if not name:
        return CheckResult(
            "warn",
            f"this node advertises {setting.address}, which is on none of its working interfaces ({usable})",
            "see `ip -brief address`; in a container, use the host's network: docker run --network host",
        )
    state = states[name.partition(":")[0]]
    speed = f", {state.speed} Mbit/s" if state.speed else ""
    return CheckResult("ok", f"{setting.address} is on {name} (MTU {state.mtu}{speed})")


def _parsed(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(address.partition("%")[0])


def _names_any(variable: str, value: str, names: list[str]) -> bool:
    if not variable.startswith(("NCCL", "BKCL")):
        return all(entry in names for entry in value.split(","))
    # Prefixes; after "=" whole names; after "^" those to leave out.
    excludes, exact = value.startswith("^"), value.lstrip("^").startswith("=")
    entries = tuple(entry.partition(":")[0] for entry in value.lstrip("^=").split(","))
    return any((name in entries if exact else name.startswith(entries)) != excludes for name in names)


def infiniband(setting: Setting, sysfs: str = "/sys/class") -> CheckResult:
    """RoCE and EFA ports too."""
    ports = network.rdma_ports(sysfs)
    if not ports:
        return CheckResult("skip", "this host has no RDMA port")

    def fact(port: str, name: str) -> str:
        device, _, number = port.partition(":")
        return read_kernel_file(f"{sysfs}/infiniband/{device}/ports/{number}", name)

    active = [port for port, state in ports.items() if state == "ACTIVE"]
    idle = [port for port in ports if port not in active]
    rates = ", ".join(sorted({rate for port in active if (rate := fact(port, "rate"))}))
    detail = f"{len(active)} of {formatting.count(len(ports), 'port')} active" + (rates and f" at {rates}")
    # Compared across hosts, this shows a port that trained at a lower rate than its peers.
    versions = {"active RDMA ports": f"{len(active)}" + (rates and f" at {rates}")}
    named = [port for port in idle if _is_asked_for(port)]
    # A spare Ethernet port, or one that was switched off, is nothing unusual.
    suspect = named or [
        port
        for port in idle
        if fact(port, "link_layer") == "InfiniBand" and "Disabled" not in fact(port, "phys_state")
    ]
    if not suspect:
        return CheckResult("ok", detail, versions=versions)
    detail += "; " + formatting.some([f"{port} is {ports[port]}" for port in suspect])
    device, _, number = suspect[0].partition(":")
    fix = f"check its cable and its port on the switch: ibstat {device} {number}"
    if ports[suspect[0]] in ("INIT", "ARMED"):
        fix = "no subnet manager has set the link up: see `sminfo`, and start opensm on the fabric"
    if named:
        return CheckResult("fail", f"{detail}, and NCCL_IB_HCA or UCX_NET_DEVICES asks for it", fix, versions)
    return CheckResult("warn", detail, fix, versions)


def _is_asked_for(port: str) -> bool:
    settings = library_settings.with_files(os.environ)
    values = (settings.get(variable, "") for variable in ("NCCL_IB_HCA", "UCX_NET_DEVICES"))
    entries = {
        entry for value in values if not value.startswith("^") for entry in value.lstrip("=").split(",")
    }
    return bool(entries & {port, port.partition(":")[0]})


def store(setting: Setting) -> CheckResult:
    if not setting.store:
        return CheckResult("skip", "a job of one node starts its own")
    timeout = min(_STORE_TIMEOUT, setting.time_limit / 3)
    try:
        address = StoreAddress.parse(setting.store)  # printed without its password
    except DlaunchError as error:
        return CheckResult("fail", str(error), "give --store as tcp://HOST:PORT or redis://HOST:PORT")
    try:
        with connect(setting.store, token=setting.token, timeout=timeout) as connected:
            trip = _round_trip(connected, timeout)
    except StoreDenied as error:
        fix = "give every node the store's token, by --token-file or DLAUNCH_TOKEN"
        return CheckResult("fail", str(error), "correct the password in the URL" if address.redis else fix)
    except StoreUnavailable as error:
        fixes = {
            "refused": "start the store (dlaunch store serve), or correct the port in --store",
            "unresolvable": f"give --store an address, or add {address.host} to /etc/hosts",
        }
        fix = fixes.get(error.reason, f"open port {address.port} of {address.host} to this host")
        return CheckResult("fail", str(error), fix, timed_out=error.reason == "unreachable")
    except StoreError as error:
        return CheckResult("fail", str(error), "see the store's log; it must accept writes and keep them")
    detail = f"{address} lets this host in; a round trip takes {trip * 1000:.2f} ms"
    if trip > _SLOW_TRIP:
        return CheckResult("warn", detail, "put the store on a host that is nearer or less busy")
    return CheckResult("ok", detail)


def _round_trip(connected: Store, timeout: float) -> float:
    key, value = f"health/{os.urandom(8).hex()}", os.urandom(16)
    connected.set(key, value)
    trips = []
    for _ in range(_TRIPS):
        began = time.perf_counter()
        if connected.get(key, timeout) != value:
            raise StoreError("the store returned another value than it was given")
        trips.append(time.perf_counter() - began)
    connected.delete(key)
    return statistics.median(trips)
