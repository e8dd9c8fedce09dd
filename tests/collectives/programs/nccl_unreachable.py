"""The ranks join, and then cannot connect in the first call."""

import os

import cupy

import dlaunch
from dlaunch.collectives.engines.ccl import comm as ccl_comm

ccl_comm.GRACE_SECONDS = 0.1
comm = dlaunch.init()
engine = comm._devices.for_all()
engine._comm._timeout = 0.1  # the joining has had the usual time
os.environ["STAND_IN_NCCL"] = "unreachable"
comm.all_reduce(cupy.ones(1))
