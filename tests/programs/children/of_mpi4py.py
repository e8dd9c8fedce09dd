"""A plain mpi4py script, in which rank 0 has children of every kind. They import this file again."""

import multiprocessing
import os
import subprocess
import sys

import mpi4py

mpi4py.rc.initialize = "late" not in sys.argv
from mpi4py import MPI  # noqa: E402

if not MPI.Is_initialized():
    MPI.Init()
world = MPI.COMM_WORLD
SIZE = "from mpi4py import MPI; raise SystemExit(10 + MPI.COMM_WORLD.size)"


def exit_with_size():
    sys.exit(10 + world.size)


def forked(ending):
    if (child := os.fork()) == 0:
        globals()["unclosed"] = open(sys.stdout.fileno(), "w", closefd=False)  # noqa: SIM115
        globals()["unclosed"].write("flushed at exit\n")
        ending()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def started(method):
    (process := multiprocessing.get_context(method).Process(target=exit_with_size)).start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    world.Barrier()
    if world.rank == 0:
        print("forked", [forked(ending) for ending in (sys.exit, lambda: sys.exit(7), lambda: 1 / 0)])
        print("started", [started(method) for method in ("fork", "spawn", "forkserver")])
        print(
            "run", [subprocess.call([sys.executable, "-c", SIZE], close_fds=close) for close in (True, False)]
        )
    print("sum", world.allreduce(1))
    if not mpi4py.rc.initialize:
        MPI.Finalize()
