"""Checks on a framework's arrays in device memory: on_stand_in.py FOLDER FRAMEWORK BACKEND PROGRAM..."""

import importlib
import re
import sys
from pathlib import Path

from harness import run_checks
from kinds import KINDS_ON_DEVICE

import dlaunch

folder, framework, backend, *programs = sys.argv[1:]
kind, comm = KINDS_ON_DEVICE[framework](), dlaunch.init()
assert (comm.device.index, comm.backend) == (comm.local_rank, backend)
assert kind.values(comm.all_reduce(kind.make([comm.rank], "float32"))) == sum(range(comm.size))
for program in programs:
    run_checks(vars(importlib.import_module(program)), comm, folder, program, kind)

mapped = set(re.findall(r"/\S*/lib(?:nccl|bkcl|xpurt|ccl)\.so\S*", Path("/proc/self/maps").read_text()))
print("all done, with", *sorted(Path(path).name for path in mapped))
