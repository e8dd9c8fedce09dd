"""A host with AMD's GPUs: made-up files of the kernel, in a mount namespace.

    wrap = rocm.host(tmp_path, rocm.Gpu(), rocm.Gpu(hidden=True))
    run(script, wrap=wrap, env=stand_ins.amd(2))

The files stay under `tmp_path`, as `sys/` and `dev/`, where a test may change them.
"""

from typing import NamedTuple

from support.sysfs import mounted, pci_device, write

CPUS = 2  # their nodes come first
INSTINCT, RADEON, RYZEN = 90402, 110000, 110003


class Gpu(NamedTuple):
    target: int = INSTINCT
    partitions: int = 1
    hidden: bool = False  # as a container hides it
    numa_node: int = -1


def uuid(card):
    return f"GPU-0a{card:02x}000000000def"


def address(card):
    return f"0001:{0x10 + card:02x}:00.0"


def gpu_id(node):
    """`node` counts the GPUs' nodes from 0."""
    return 50000 + node


def host(folder, *gpus):
    """What goes in front of a command to run it on such a host."""
    nodes = [{"cpu_cores_count": 48, "simd_count": 0, "drm_render_minor": 0}] * CPUS
    write(folder / "dev", kfd="")
    for card, gpu in enumerate(gpus):
        pci_class = "0x120000" if gpu.target == INSTINCT else "0x030000"
        write(pci_device(folder, address(card)), numa_node=gpu.numa_node, **{"class": pci_class})
        for partition in range(gpu.partitions):
            minor = 128 + len(nodes) - CPUS
            facts = {"cpu_cores_count": 0, "simd_count": 1216, "gfx_target_version": gpu.target}
            facts |= {"location_id": (0x10 + card) << 8 | partition, "domain": 1, "drm_render_minor": minor}
            nodes.append(facts | {"unique_id": 0 if gpu.target == RYZEN else int(uuid(card)[4:], 16)})
            if not gpu.hidden:
                write(folder / "dev/dri", **{f"renderD{minor}": ""})
    for number, facts in enumerate(nodes):
        write(
            folder / f"sys/class/kfd/kfd/topology/nodes/{number}",
            gpu_id=gpu_id(number - CPUS) if facts["simd_count"] else 0,
            properties="\n".join(f"{name} {value}" for name, value in facts.items()),
        )
    return mounted(folder, "dev", "sys/class", "sys/bus", hidden=["kfd", "dri"])
