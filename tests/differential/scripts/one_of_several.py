"""The Python part of a world whose other program is one_of_several.c."""

import os
import sys
from array import array

from mpi4py import MPI

world, total = MPI.COMM_WORLD, array("i", [0])
world.Allreduce(array("i", [world.rank]), total)
words = ["python", world.rank, world.Get_attr(MPI.APPNUM), total[0], os.uname().nodename]
words += [os.path.basename(os.getcwd()) == "there", os.getenv("A"), os.getenv("B"), *sys.argv[1:]]
sys.stdout.write(f"result: {' '.join(map(str, words))}\n")
