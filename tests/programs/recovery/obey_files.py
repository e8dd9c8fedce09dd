"""Runs until a file tells it to end. On TERM rank 0 exits at once, and the others take $SAVE_TIME to save."""

import os
import signal
import sys
import time

import dlaunch

rank, size, restarts = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))


def save(*_):
    time.sleep(0 if rank == "0" else float(os.environ["SAVE_TIME"]))
    os.write(1, f"saved {rank} of {size}\n".encode())
    os._exit(143)


if "SAVE_TIME" in os.environ:
    signal.signal(signal.SIGTERM, save)
if "NO_RELAY" in os.environ:
    del os.environ["DLAUNCH_ATTEMPT_RELAY"]
comm, written = dlaunch.init(), None
print(f"rank {rank} of {size}, restart {restarts}, pid {os.getpid()}")
while not os.path.exists("finish"):
    if os.path.exists(f"fail-{rank}-{restarts}"):
        sys.exit(7)
    if os.path.exists(f"write-{restarts}") and not written:
        written = comm.store.compare_set("key", None, f"restart {restarts}".encode())
        print("the key holds", written.decode())
        open(f"written-{restarts}", "w").close()
    time.sleep(0.02)
