import sys

from mpi4py import MPI

(MPI.Comm.Get_parent() or MPI.COMM_SELF.Spawn(sys.executable, [__file__], 2)).Disconnect()
