"""Says where it runs, and which signals it gets."""

import os
import signal
import sys
import time


def note(signum, _):
    os.write(1, f"got {signal.Signals(signum).name}\n".encode())
    if signum != signal.SIGUSR1:
        time.sleep(0.3)  # a second signal would arrive meanwhile
        sys.exit(0)


for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(signum, note)
print("up", os.uname().nodename, os.getpid())
for _ in range(1000):  # a signal that comes just before a sleep is handled only after it
    time.sleep(0.1)
