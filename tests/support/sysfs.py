"""A made-up machine under /sys, for the commands that run in a mount namespace of their own."""

import shlex
from pathlib import Path

from support import needs


def made_up(folder, nodes, siblings=(), devices=None, without_memory=()):
    """The words that go in front of a command.

    `nodes` has each NUMA node's CPUs, `siblings` those that share a core, `devices` a node by PCI address.
    """
    system, numbers = folder / "sys/devices/system", range(len(nodes))
    write(system / "node", has_memory=_listed(set(numbers) - set(without_memory)))
    write(system / "cpu", online=_listed(cpu for cpus in nodes for cpu in cpus))
    for number, cpus in enumerate(nodes):
        distances = " ".join(str(10 + 6 * abs(number - other)) for other in numbers)
        write(system / f"node/node{number}", cpulist=_listed(cpus), distance=distances)
        for cpu in cpus:
            core = next((core for core in siblings if cpu in core), [cpu])
            write(system / f"cpu/cpu{cpu}/topology", thread_siblings_list=_listed(core))
    for address, node in (devices or {}).items():
        write(pci_device(folder, address), numa_node=node)
    return mounted(folder, "sys/devices/system", *["sys/bus"] * bool(devices))


def pci_device(folder, address):
    return folder / "sys/bus/pci/devices" / address


def write(path, **files):
    path.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (path / name).write_text(f"{text}\n")


def mounted(folder, *tops, hidden=()):
    """The words that put these folders of `folder` in the place of the real ones.

    Whatever else is in those stays, by a link, unless its name is `hidden`.
    """
    needs.root()
    mounts = []
    for root in {top.partition("/")[0] for top in tops}:
        (real := folder / "real" / root).mkdir(parents=True)
        mounts.append(["mount", "--rbind", f"/{root}", real])
    for top in tops:
        for path in Path("/", top).iterdir():
            if path.name not in hidden and not (link := folder / top / path.name).exists():
                link.symlink_to(folder / "real" / top / path.name)
        mounts.append(["mount", "--bind", folder / top, f"/{top}"])
    script = "; ".join(shlex.join(map(str, mount)) for mount in mounts)
    return [needs.program("unshare"), "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]


def _listed(numbers):
    return ",".join(map(str, sorted(numbers)))
