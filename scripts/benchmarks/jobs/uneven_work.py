"""A plain gloo job in which one rank has 20% more work: uneven_work.py CAUSE RANK [CONTROL_GROUP]

A step takes 50 ms, of which a tenth is computed and the rest slept, as if a device worked. With the cause
"none" all ranks are even, and compute for all of a step of about 10 ms.
"""

import gc
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP, COMPUTED, EXTRA = 0.05, 0.005, 0.2
CALIBRATION, QUOTA_PERIOD = 10, 0.1

dist.init_process_group("gloo")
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


def set_quota(group, marks):
    """Just enough CPU time for steps that are a fifth longer."""
    steps = [(wall - before, cpu - earlier) for (before, earlier), (wall, cpu) in itertools.pairwise(marks)]
    wall, cpu = map(statistics.median, zip(*steps, strict=True))
    quota, period = int(cpu / wall / (1 + EXTRA) * QUOTA_PERIOD * 1e6), int(QUOTA_PERIOD * 1e6)
    if (group / "cpu.max").exists():
        (group / "cpu.max").write_text(f"{quota} {period}")
    else:
        (group / "cpu.cfs_quota_us").write_text(str(quota))
    (group / "cgroup.procs").write_text(str(os.getpid()))


gc.freeze()  # torch's own objects would take longer to collect than the heap below
heap = [[] for _ in range(400_000 if cause == "collection" and is_slow else 0)]
gradients, marks, owed = torch.zeros(16), [], 0.0
for step, _ in enumerate(torch.utils.data.DataLoader(Samples())):
    forward()
    if is_slow and cause == "function":
        augment()
    elif is_slow and cause == "collection" and (owed := owed + EXTRA * STEP) > 0:
        began = time.thread_time()
        gc.collect()
        owed -= time.thread_time() - began
    elif is_slow and cause == "quota" and step <= CALIBRATION:
        marks.append((time.monotonic(), time.process_time()))
        if step == CALIBRATION:
            set_quota(Path(sys.argv[3]), marks)
    dist.all_reduce(gradients)
    if step == 0 and dist.get_rank() == 0:
        print("first step", flush=True)
