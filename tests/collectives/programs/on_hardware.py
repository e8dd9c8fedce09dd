"""The suite on real devices, for scripts/check-accelerator: on_hardware.py FOLDER FRAMEWORK"""

import os
import sys
from pathlib import Path

import numpy as np
import on_device
import suite
from harness import run_checks
from kinds import KINDS_ON_DEVICE

import dlaunch
from dlaunch.collectives.device import frameworks, selection
from dlaunch.collectives.engines.ccl.library import load_ccl

SHARING_SINCE = (2, 30)


def take_device():
    """This rank's device, shared with others if there are too few."""
    count, rank = dlaunch.device.count(), int(os.environ["LOCAL_RANK"])
    device = dlaunch.device.set(rank % count)
    if device.kind == "gpu" and int(os.environ["LOCAL_WORLD_SIZE"]) > count:
        if load_ccl("nccl").version >= SHARING_SINCE:
            os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        else:  # it allows that only to ranks that it takes to be on different hosts
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return device


def check_calls_are_ordered_on_the_current_stream(comm, kind):
    """On any other stream, the all-reduce would start before the long queue has made its input."""
    if hasattr(kind, "torch"):
        api = kind.torch.get_device_module(kind.make(0, "float32").device)
        side_stream = api.stream(api.Stream())
    elif hasattr(kind, "cupy"):
        side_stream = kind.cupy.cuda.Stream(non_blocking=True)
    else:
        side_stream = kind.paddle.device.stream_guard(kind.paddle.device.Stream())
    with side_stream:
        for op, expected in (("sum", 200 * comm.size), ("max", 200)):
            x = kind.make(np.zeros(1 << 26), "float32")
            for _ in range(200):
                x += 1
            suite.same(kind, comm.all_reduce(x[-1000:], op), [expected] * 1000)


def check_closing_lets_queued_work_finish(comm, kind):
    group = comm.group(range(comm.size), ring_id=9)
    y = group.all_reduce(kind.make([1], "float32"))
    group.close()
    suite.same(kind, y, [comm.size])


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    kind = KINDS_ON_DEVICE[name]()
    device = take_device()
    if not any(
        type(view).__name__.lower() == name for view in frameworks.loaded(selection.vendor_of(device), device)
    ):
        Path(folder, "no-device-build").touch()
        sys.exit()
    comm = dlaunch.init(timeout=120)
    for label, checks in (("suite", vars(suite)), ("on_device", vars(on_device)), ("hardware", globals())):
        run_checks(checks, comm, folder, label, kind)
    if comm.rank == 0:
        print(f"{name} {sys.modules[name].__version__} on {load_ccl(comm.backend).title}: {comm}")
