"""Checks on pretend arrays, in a job that finds its XPU as any does: on_xpu.py FOLDER BACKEND [PROGRAM...]"""

import importlib
import sys
from pathlib import Path

import pretend
from harness import run_checks

import dlaunch
from dlaunch.collectives.arrays import library

folder, backend, *programs = sys.argv[1:]
comm = dlaunch.init()
assert (comm.device, comm.backend) == (f"xpu:{comm.local_rank}", backend)
pretend.LIBRARY.own, pretend.LIBRARY.on_host = str(comm.device), backend == "oneccl"
library.ADAPTERS["pretend"] = "Array", "pretend"
kind = pretend.Kind()

assert comm.all_reduce(kind.make([comm.rank], "float32")).values == sum(range(comm.size))
for program in programs:
    run_checks(vars(importlib.import_module(program)), comm, folder, program, kind)

mapped = Path("/proc/self/maps").read_text()
loaded = {name for name in ("libnccl", "libccl", "libbkcl") if f"/{name}." in mapped}
assert loaded == {{"oneccl": "libccl", "bkcl": "libbkcl"}[backend]}, loaded
assert "dlaunch.collectives.engines.ccl.nccl" not in sys.modules
print("all done")
