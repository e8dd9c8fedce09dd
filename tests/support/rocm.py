"""A host with AMD's GPUs: made-up files of the kernel, in a mount namespace.

    wrap = rocm.host(tmp_path, rocm.Gpu(), rocm.Gpu(hidden=True))
    run(script, wrap=wrap, env=stand_ins.amd(2))

The files stay under `tmp_path`, as `sys/` and `dev/`, where a test may change them.
"""

import shlex
from pathlib import Path
from typing import NamedTuple

from support import needs

CPUS = 2  # their nodes come first
INSTINCT, RADEON, RYZEN = 90402, 110000, 110003


class Gpu(NamedTuple):
    target: int = INSTINCT
    partitions: int = 1
    hidden: bool = False  # as a container hides it


def uuid(card):
    return f"GPU-0a{card:02x}000000000def"


def address(card):
    return f"0001:{0x10 + card:02x}:00.0"


def gpu_id(node):
    """`node` counts the GPUs' nodes from 0."""
    return 50000 + node


def write(path, **files):
    path.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (path / name).write_text(f"{text}\n")


def host(folder, *gpus):
    """What goes in front of a command to run it on such a host."""
    needs.root()
    nodes = [{"cpu_cores_count": 48, "simd_count": 0, "drm_render_minor": 0}] * CPUS
    write(folder / "dev", kfd="")
    for card, gpu in enumerate(gpus):
        pci_class = "0x120000" if gpu.target == INSTINCT else "0x030000"
        write(folder / "sys/bus/pci/devices" / address(card), **{"class": pci_class})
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
    mounts = []
    for top in ("dev", "sys/class", "sys/bus"):  # whatever else is there stays, by a link
        (real := folder / "real" / top.partition("/")[0]).mkdir(parents=True, exist_ok=True)
        if top != "sys/bus":
            mounts.append(["mount", "--rbind", f"/{real.name}", real])
        for path in Path("/", top).iterdir():
            if path.name not in ("kfd", "dri", "pci"):
                (folder / top / path.name).symlink_to(folder / "real" / top / path.name)
        mounts.append(["mount", "--bind", folder / top, f"/{top}"])
    script = "; ".join(shlex.join(map(str, mount)) for mount in mounts)
    return [needs.program("unshare"), "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh"]
