"""Puts a rank on an accelerator when scripts/check-accelerator asks for that, and else leaves it on the CPU.

Import it last: dlaunch preloads only the imports that come before a script's own modules.
"""

import os

VARIABLE = "CHECK_ON_ACCELERATOR"
TORCH_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}


def take_device() -> str:
    """This rank's device, shared with others if there are too few. Import the framework first."""
    if not os.environ.get(VARIABLE):
        return "cpu"
    import dlaunch

    count, rank = dlaunch.device.count(), int(os.environ["LOCAL_RANK"])
    if int(os.environ["LOCAL_WORLD_SIZE"]) > count:
        # NCCL and RCCL let ranks share a GPU if they take them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return dlaunch.device.set(rank % count)


def take_torch_device() -> tuple[str, str]:
    """torch's names for that device and for its usual back end."""
    device = take_device().replace("gpu", "cuda")
    return device, TORCH_BACKENDS[device.partition(":")[0]]
