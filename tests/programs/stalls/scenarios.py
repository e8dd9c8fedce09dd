"""What the with_*.py beside it do. Each of those imports its library first, so that it is preloaded."""

import ctypes
import os
import signal
import sys
import time


def load(how):
    if how == "chatter":
        while True: print("still here"); time.sleep(0.05)  # fmt: skip  # noqa: E701, E702 (one line to name)
    elif how == "hold-gil":
        ctypes.PyDLL(None).sleep(600)
    elif how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif how == "exit":
        sys.exit(0)
    elif how == "vanish":
        os._exit(0)


def hang(comm, rank, how):
    comm.barrier()
    print("pid", rank, os.getpid())
    if rank == 1:
        load(how)
    comm.barrier()


def advance(comm, rank):
    """Rank 0 is always found in the same barrier, and rank 1 in the same sleep."""
    for _ in range(10):
        time.sleep(0.5 * rank)
        comm.barrier()


def debug(comm, rank):
    time.sleep(3)
    if rank == 0:
        breakpoint()
    comm.barrier()


def run(comm, rank):
    name, *arguments = sys.argv[1:]
    {"hang": hang, "advance": advance, "debug": debug}[name](comm, rank, *arguments)
