"""AMD's RCCL, which has NCCL's functions, constants, versions and variables."""

from __future__ import annotations

import os

from dlaunch.collectives.device.amd import AMD
from dlaunch.collectives.engines.ccl.loader import SearchPaths, open_library
from dlaunch.collectives.engines.ccl.nccl import NCCL

SEARCH = SearchPaths(
    "RCCL",
    "librccl.so.1",
    "DLAUNCH_RCCL_LIBRARY",
    ("torch/lib", "_rocm_sdk_libraries*/lib"),
    "install torch's ROCm build, or ROCm's `rccl` package",
    other_files=("librccl.so",),  # torch's wheel drops the number
    last_folders=(os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib"),),
)


class RCCL(NCCL):
    name, search, vendor = "rccl", SEARCH, AMD


def load() -> RCCL:
    return RCCL(open_library(SEARCH))
