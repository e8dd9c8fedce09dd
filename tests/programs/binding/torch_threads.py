"""Prints torch's thread count, and the CPUs of all threads once its pool has worked."""

import os

import torch

torch.ones(2000, 2000).sum()
cpus = set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")))
print(f"{torch.get_num_threads()} threads on {sorted(cpus)}")
