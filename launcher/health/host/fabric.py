"""The state of InfiniBand, RoCE and EFA ports."""

from __future__ import annotations

import os

from dlaunch.collectives import network
from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.health.host.probes import Reading
from dlaunch.launcher.health.host.report import Setting


def infiniband(setting: Setting, sysfs: str = "/sys/class") -> Reading:
    ports = network.rdma_ports(sysfs)
    if not ports:
        return Reading("skip", "this host has no RDMA port")

    def fact(port: str, name: str) -> str:
        device, _, number = port.partition(":")
        return cgroups.read(f"{sysfs}/infiniband/{device}/ports/{number}", name)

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
        return Reading("ok", detail, versions=versions)
    detail += "; " + formatting.some([f"{port} is {ports[port]}" for port in suspect])
    device, _, number = suspect[0].partition(":")
    fix = f"check its cable and its port on the switch: ibstat {device} {number}"
    if ports[suspect[0]] in ("INIT", "ARMED"):
        fix = "no subnet manager has set the link up: see `sminfo`, and start opensm on the fabric"
    if named:
        return Reading("fail", f"{detail}, and NCCL_IB_HCA or UCX_NET_DEVICES asks for it", fix, versions)
    return Reading("warn", detail, fix, versions)


def _is_asked_for(port: str) -> bool:
    values = (os.environ.get(variable, "") for variable in ("NCCL_IB_HCA", "UCX_NET_DEVICES"))
    entries = {
        entry for value in values if not value.startswith("^") for entry in value.lstrip("=").split(",")
    }
    return bool(entries & {port, port.partition(":")[0]})
