"""A plain torch job in which one rank has 20% more work: uneven_work.py CAUSE RANK [CONTROL_GROUP]

A step takes 50 ms, of which 3 are computed and the rest slept, as if a device worked. With the cause
"none" all ranks are even, and compute for all of a step of about 10 ms.
"""

import gc
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

# isort: split
from own_device import take_torch_device

STEP, COMPUTED, EXTRA = 0.05, 0.003, 0.2
ADJUSTED_EVERY, QUOTA_PERIOD = 12, 100_000  # steps; the kernel's default, in microseconds

device, backend = take_torch_device()
dist.init_process_group(backend)
cause, is_slow = sys.argv[1], dist.get_rank() == int(sys.argv[2])


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))


def forward():
    if cause == "none":
        for _ in range(1000):
            sum(range(700))
    else:
        compute(COMPUTED)
        time.sleep(STEP - COMPUTED)


def augment():
    compute(EXTRA * STEP)


def decode():
    if cause == "loader" and is_slow:
        time.sleep(EXTRA * STEP)
    return 1.0


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (decode() for _ in itertools.count())


class Quota:
    """Adjusts itself, so that it stops the rank for a fifth of a step however busy the machine is."""

    def __init__(self, group):
        self.group, self.is_version_2 = group, (group / "cpu.max").exists()
        self.share, self.before = 0.0, self.clocks()
        (group / "cgroup.procs").write_text(str(os.getpid()))

    def clocks(self):
        counters = dict(map(str.split, (self.group / "cpu.stat").read_text().splitlines()))
        stopped = (
            int(counters["throttled_usec"]) / 1e6
            if self.is_version_2
            else int(counters["throttled_time"]) / 1e9
        )
        return time.monotonic(), time.process_time(), stopped

    def adjust(self):
        before, self.before = self.before, self.clocks()
        wall, cpu, stopped = (now - then for now, then in zip(self.before, before, strict=True))
        wanted = wall - stopped + EXTRA * STEP * ADJUSTED_EVERY
        self.share = self.share * (wall / wanted) ** 0.5 if self.share else cpu / wanted
        quota = self.group / ("cpu.max" if self.is_version_2 else "cpu.cfs_quota_us")
        quota.write_text(str(int(self.share * QUOTA_PERIOD)))


gc.freeze()  # torch's own objects would take longer to collect than the heap below
heap = [[] for _ in range(400_000 if cause == "collection" and is_slow else 0)]
quota = Quota(Path(sys.argv[3])) if is_slow and cause == "quota" else None
gradients, owed = torch.zeros(16, device=device), 0.0
for step, _ in enumerate(torch.utils.data.DataLoader(Samples())):
    forward()
    if is_slow and cause == "function":
        augment()
    elif is_slow and cause == "collection" and (owed := owed + EXTRA * STEP) > 0:
        began = time.thread_time()
        gc.collect()
        owed -= time.thread_time() - began
    elif quota and step and step % ADJUSTED_EVERY == 0:
        quota.adjust()
    dist.all_reduce(gradients)
    gradients.cpu()  # waits for a device
    if step == 0 and dist.get_rank() == 0:
        print("first step", flush=True)
