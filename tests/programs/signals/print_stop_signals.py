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
time.sleep(600)
