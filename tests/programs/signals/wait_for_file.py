"""Ends when the file argv[1] exists, or on INT."""

import os
import signal
import sys
import time

signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\n"))
signal.signal(signal.SIGINT, lambda *_: sys.exit(print("interrupted")))
os.write(1, b"ready\n")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
