"""The real NCCL, as far as it goes without a GPU."""

from pathlib import Path

import cupy
import numpy as np
from harness import refused

import dlaunch
from dlaunch.collectives.engines.ccl.library import load_ccl
from dlaunch.collectives.flags import UNIFIED_COMM

comm = dlaunch.init()
x = cupy.ones(1)
comm.all_reduce(np.ones(1))
assert "libnccl" not in Path("/proc/self/maps").read_text()
vendor, ids = load_ccl("nccl"), []
connect = vendor.connect
vendor.connect = lambda group_id, *rest: ids.append(group_id) or connect(group_id, *rest)
for unified in (1, 0):
    dlaunch.set_flags({UNIFIED_COMM: unified})
    for _ in range(2):
        with refused("joining a group on gpu:", vendor.title, "unhandled cuda error"):
            comm.group([0, 1], ring_id=unified).all_reduce(x)
dlaunch.set_flags({UNIFIED_COMM: 1})
vendor.ranks_per_id = 1
with refused("joining a group on gpu:", vendor.title, "unhandled cuda error"):
    comm.group([0, 1], ring_id=2).all_reduce(x)
assert ids[2][:128] != ids[2][128:]
assert len(set(ids)) == 3 and comm.all_gather_object(ids) == [ids, ids]
print(vendor.title, [len(group_id) for group_id in ids])
