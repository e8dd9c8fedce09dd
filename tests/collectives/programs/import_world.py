"""Prints the variables that the preloaded module reads, and the large libraries that it imports."""

import importlib
import os
import sys
import threading

importlib.import_module("numpy")
read, get = [], type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: read.append(name) or get(self, name)
descriptors = os.listdir("/proc/self/fd")
importlib.import_module("dlaunch.collectives.world")
assert os.listdir("/proc/self/fd") == descriptors and threading.active_count() == 1
print(read, {"mpi4py", "torch", "paddle"} & set(sys.modules))
