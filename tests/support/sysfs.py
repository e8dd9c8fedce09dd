"""A made-up machine under /sys, for the commands that run in a mount namespace of their own."""

from support import needs

_MOUNT = """
for path in $(cat "$0/mounts"); do mount --bind "$0$path" "$path" || exit; done
exec "$@"
"""


def made_up(folder, nodes, siblings=(), devices=None, without_memory=()):
    """The words that go in front of a command.

    `nodes` has each NUMA node's CPUs, `siblings` those that share a core, `devices` a node by PCI address.
    """
    needs.root()
    files, numbers = {}, range(len(nodes))
    files["devices/system/node/has_memory"] = _listed(set(numbers) - set(without_memory))
    for number, cpus in enumerate(nodes):
        files[f"devices/system/node/node{number}/cpulist"] = _listed(cpus)
        distances = " ".join(str(10 + 6 * abs(number - other)) for other in numbers)
        files[f"devices/system/node/node{number}/distance"] = distances
        for cpu in cpus:
            core = next((core for core in siblings if cpu in core), [cpu])
            files[f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = _listed(core)
    files["devices/system/cpu/online"] = _listed(cpu for cpus in nodes for cpu in cpus)
    files |= {f"bus/pci/devices/{address}/numa_node": node for address, node in (devices or {}).items()}
    for name, text in files.items():
        (path := folder / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    (folder / "mounts").write_text("/sys/devices/system" + " /sys/bus" * bool(devices))
    return ["unshare", "--mount", "sh", "-c", _MOUNT, str(folder)]


def _listed(numbers):
    return ",".join(map(str, sorted(numbers)))
