"""The suite on this machine, for scripts/check-accelerator: on_hardware.py FOLDER FRAMEWORK"""

import sys

import numpy as np
import on_device
import suite
from harness import run_checks
from kinds import KINDS, KINDS_ON_DEVICE
from own_device import take_device

import dlaunch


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
            x = kind.make(np.zeros(1 << 24), "float32")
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
    kind, groups = KINDS_ON_DEVICE[name](), {"suite": vars(suite)}
    if take_device() == "cpu":
        kind = KINDS[name]()
    else:
        groups |= {"on_device": vars(on_device), "hardware": globals()}
    comm = dlaunch.init()
    for label, checks in groups.items():
        run_checks(checks, comm, folder, label, kind)
