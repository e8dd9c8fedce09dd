"""With the argument "leave", it exits at the first."""

import signal
import sys
import time


def note(signum, frame):
    print("got", signal.Signals(signum).name)
    if sys.argv[1:] == ["leave"]:
        sys.exit(0)


for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(signum, note)
print("ready")
while True:  # Python runs no handler for a signal that comes just before a sleep, until the sleep ends
    time.sleep(0.1)
