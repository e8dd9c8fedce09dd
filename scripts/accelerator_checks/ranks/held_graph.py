"""Captures an all-reduce, replays it, and ends with the graph still held: held_graph.py FRAMEWORK

NCCL's destroy waits for every graph that has one of its calls, and Python frees globals after it has run.
"""

import sys
import time

from kinds import KINDS_ON_DEVICE
from own_device import take_device
from suite import same

import dlaunch


def capture_torch(torch, work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def capture_paddle(paddle, work):
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph(paddle.CUDAPlace(device.index))
    graph.capture_begin()
    work()
    graph.capture_end()
    return graph.replay


def capture_cupy(cupy, work):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        work()
        return stream.end_capture().launch


name = sys.argv[1]
kind, device = KINDS_ON_DEVICE[name](), take_device()
comm = dlaunch.init()
x = kind.make([1] * 1000, "float64")
same(kind, comm.all_reduce(x, out=x), [comm.size] * 1000, "float64")  # connecting cannot be captured
capture = {"torch": capture_torch, "paddle": capture_paddle, "cupy": capture_cupy}[name]
replay = capture(sys.modules[name], lambda: comm.all_reduce(x, out=x))
for sums in range(2, 5):
    replay()
    dlaunch.device.synchronize()
    same(kind, x, [comm.size**sums] * 1000, "float64")
print(f"done at {time.monotonic()}", flush=True)
