"""Prints what the process title must leave as it is, then waits for a file called "go"."""

import ctypes
import os
import sys
import time

getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
intact = all(getenv(name) == value for name, value in os.environb.items())
print(f"pid {os.getpid()}", intact, sys.argv[1:], sys.orig_argv[1:] == sys.argv)
while not os.path.exists("go"):
    time.sleep(0.01)
