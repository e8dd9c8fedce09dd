"""Three ranks on a BKCL that is wrong, idle or refusing, and then sound."""

import os

import paddle
from harness import refused

import dlaunch

comm = dlaunch.init()
x = paddle.ones([1])
for ring, (fault, words) in enumerate(
    {
        "wrong": ["libbkcl.so failed an all-reduce whose answer is known", "float32 sum"],
        "idle": ["answer is known", "has the bytes 0000"],
        "refusing": ["joining a group on xpu:", "BKCL says: result 0"],
    }.items()
):
    os.environ["STAND_IN_BKCL"] = fault
    for _ in range(2):
        with refused(*words):
            comm.group(range(3), ring + 1).all_reduce(x)
del os.environ["STAND_IN_BKCL"]
group = comm.group([0, 1], 9) if comm.rank < 2 else None
for _ in range(2 if group else 0):  # rank 0 finds that they disagree, and only its abort ends rank 1's call
    with refused("all_reduce failed", "BKCL says"):
        group.all_reduce(paddle.ones([1 + comm.rank]))
print("sum", comm.all_reduce(x).numpy())
