"""Points each communication library at the interface by which the other nodes reach this one."""

from __future__ import annotations

import glob
import ipaddress
from collections.abc import Mapping

from dlaunch.collectives import library_settings
from dlaunch.collectives.environment import read_kernel_file

# These choose an interface for sockets only. With an RDMA fabric they carry the handshake, not the data.
_SOCKET_INTERFACES = (
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "BKCL_SOCKET_IFNAME",
    "CCL_KVS_IFACE",
    "FI_TCP_IFACE",
)
VARIABLES = (*_SOCKET_INTERFACES, "UCX_NET_DEVICES", "UCX_TCP_AF_PRIO", "NCCL_SOCKET_FAMILY")
_FABRICS = ("/sys/class/infiniband/*", "/dev/cxi*", "/dev/hfi*", "/dev/ipath*", "/dev/kgni*")


def interface_addresses() -> dict[str, list[str]]:
    import socket

    import psutil

    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [entry.address.partition("%")[0] for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
    }


def rdma_ports(sysfs: str = "/sys/class") -> dict[str, str]:
    """The state of each InfiniBand, RoCE or EFA port, such as {"mlx5_0:1": "ACTIVE"}."""
    ports = {}
    for folder in sorted(glob.glob(f"{sysfs}/infiniband/*/ports/*")):
        device, _, number = folder.split("/")[-3:]
        ports[f"{device}:{number}"] = read_kernel_file(folder, "state").rpartition(" ")[2]
    return ports


def has_fabric() -> bool:
    """Is there any such device, in whatever state?"""
    return any(map(glob.glob, _FABRICS))


def interface_of(address: str, interfaces: Mapping[str, list[str]]) -> str | None:
    ours = ipaddress.ip_address(address.partition("%")[0])
    return next((name for name, its in interfaces.items() if ours in map(ipaddress.ip_address, its)), None)


def interface_variables(address: str, given: Mapping[str, str]) -> dict[str, str]:
    """What to add to an environment that holds `given`. What it or a library's file sets is kept."""
    interfaces = interface_addresses()
    if (name := interface_of(address, interfaces)) is None:
        return {}
    wanted, chosen = dict.fromkeys(_SOCKET_INTERFACES, name), library_settings.with_files(given)
    if any(other != name and other.startswith(name) for other in interfaces):
        wanted["NCCL_SOCKET_IFNAME"] = f"={name}"  # NCCL takes a name as a prefix: eth1 matches eth10
    # This one lists every device that MPI may use, so naming an Ethernet port would shut out the fabric.
    if "ACTIVE" not in rdma_ports().values():
        wanted["UCX_NET_DEVICES"] = name.partition(":")[0]
    if ":" in address:
        wanted["UCX_TCP_AF_PRIO"] = "inet6,inet"
        if not chosen.get("NCCL_SOCKET_IFNAME"):
            wanted["NCCL_SOCKET_FAMILY"] = "AF_INET6"
    # NCCL knows which files are its own. The wheels' UCX and libfabric read none of the site's, so are told.
    return {
        variable: chosen.get(variable) or value
        for variable, value in wanted.items()
        if not (chosen if variable.startswith("NCCL_") else given).get(variable)
    }
