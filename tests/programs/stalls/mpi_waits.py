"""Each rank but 0 waits for rank 0, in a call that is spelled in its own way."""

import functools
import time
import types

import numpy as np
from mpi4py import MPI
from mpi4py.MPI import COMM_WORLD

import dlaunch

ours = dlaunch.init()
world = MPI.COMM_WORLD
state = types.SimpleNamespace(comms={"all": world.Dup()})


def alias(meet=world.Barrier):
    meet()


def lookup():
    state.comms["all"].bcast(None if world.rank else 1, root=0)


def result():
    (lambda: world)().recv(source=0)


def request():
    for each in [world.irecv(source=0)]:
        each.wait()


def partial():
    take = functools.partial(world.Recv, bytearray(1))
    try:
        raise KeyError
    except KeyError:
        take(*[0], tag=5)


def handle():
    started = ours.all_reduce(np.ones(1), async_op=True)
    started.wait()


def imported():
    COMM_WORLD.Probe(0)


[functools.partial(time.sleep, 600), alias, lookup, result, request, partial, imported, handle][world.rank]()
