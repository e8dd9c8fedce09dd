"""Rank 0 leaves at once on TERM. The others take longer to save than the grace after a failure."""

import os
import signal
import sys
import time

rank, stop = int(os.environ["RANK"]), []


def note(signum, frame):
    os.write(1, f"rank{rank}:{signal.Signals(signum).name}\n".encode())
    if signum == signal.SIGTERM:
        stop.append(signum)


for signum in [signal.SIGTERM] + [signal.SIGUSR1, signal.SIGUSR2] * (rank != 1):
    signal.signal(signum, note)
print("ready")
while not stop:
    time.sleep(0.02)
if rank == 0:
    sys.exit(1)
time.sleep(4)
print("saved")
