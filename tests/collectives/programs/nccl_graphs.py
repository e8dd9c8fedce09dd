"""Ends while torch's CUDA graphs hold calls on the world, and on a group that is closed."""

import torch

import dlaunch
from dlaunch.collectives.engines.ccl import comm as ccl_comm

ccl_comm.RELEASE_SECONDS = 0.5
world, graphs = dlaunch.init(), []
for comm in (world, world.split(0)):
    x = comm.all_reduce(torch.ones(1, device="cuda"))
    graphs.append(graph := torch.cuda.CUDAGraph())
    with torch.cuda.graph(graph):
        comm.all_reduce(x, out=x)
    graph.replay(), graph.replay()
    assert x.item() == 8
comm.close()
print("past the close")
