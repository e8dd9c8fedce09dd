"""A rank that leaves MPI to another program: this file, with no argument."""

import multiprocessing
import os
import subprocess
import sys

command = [sys.executable, __file__]


def main():
    from mpi4py import MPI

    print("sum", MPI.COMM_WORLD.allreduce(1))


match sys.argv[1:]:
    case []:
        main()
    case ["child"]:
        subprocess.run(command, check=True, close_fds=False)
    case ["fork"]:
        multiprocessing.get_context("fork").Process(target=main).start()
    case ["exec"]:
        os.execv(command[0], command)
    case ["exec-after-mpi"]:
        from mpi4py import MPI

        MPI.Finalize()
        os.execvp(command[0], command)
