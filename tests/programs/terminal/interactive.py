"""Rank 0 uses its terminal in every way. All ranks report its size, and wait for it to change."""

import getpass
import os
import signal
import subprocess
import sys
import termios
import tty

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print("terminals", *map(os.isatty, (0, 1, 2)), tuple(os.get_terminal_size()))
signal.sigwait([signal.SIGWINCH])
print("\x1b[31mresized\x1b[0m", os.get_terminal_size(2).columns)
if os.environ["RANK"] != "0":
    try:
        getpass.getpass("never: ")
    except EOFError:
        print("no keyboard", os.read(2, 1))
    sys.exit()

print("secret of", len(getpass.getpass("key: ")))
print("name", input("name: ").upper())
print("lines", sys.stdin.read().split())

usual = termios.tcgetattr(0)
tty.setraw(0)
print("raw")
print("got", os.read(0, 1))
termios.tcsetattr(0, termios.TCSANOW, usual)

import readline  # noqa: E402, F401

print("edited", input("edit: "))
subprocess.Popen(["sh", "-c", f"while kill -0 {os.getpid()}; do sleep 0.05; done 2>&-; echo outlived"])
