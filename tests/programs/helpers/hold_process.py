"""Holds a process as a debugger does, until it ends."""

import ctypes
import os
import sys

PTRACE_ATTACH = 16

pid = int(sys.argv[1])
assert ctypes.CDLL(None).ptrace(PTRACE_ATTACH, pid, None, None) == 0, "ptrace is denied"
os.waitpid(pid, 0)
print("held", flush=True)
os.waitpid(pid, 0)
