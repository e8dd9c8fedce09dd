"""Prints the pids and the segments that it would leave. Rank 0 fails when its stdin closes."""

import fcntl
import os
import subprocess
import sys
import termios
import time
from multiprocessing import resource_tracker, shared_memory
from pathlib import Path

from mpi4py import MPI

subprocess.run([sys.executable, Path(__file__).with_name("daemonize.py")], start_new_session=True)
segment = shared_memory.SharedMemory(create=True, size=10)
while any(fcntl.ioctl(resource_tracker.getfd(), termios.FIONREAD, bytes(4))):
    time.sleep(0.01)  # until the tracker, which removes it, has started and knows of it
ours = Path("/dev/shm", os.environ["DLAUNCH_ATTEMPT_SHM"] + "ours")
ours.touch()
for line in Path("/proc/self/maps").read_text().splitlines():
    if "/dev/shm/" in line and "deleted" not in line:
        print("segment", line.split()[-1])
print("segment", ours)
print("pid", os.getpid())
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 0:
    sys.stdin.readline()
    os._exit(3)
time.sleep(600)
