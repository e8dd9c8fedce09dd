"""Rank 0 writes for ever. Rank 1 fails once rank 0 has written argv[1] bytes and is no longer read."""

import os
import select
import sys
import time

LINE = "x" * 10000

print("pid", os.getpid(), file=sys.stderr)
if os.environ["RANK"] == "1":
    while not os.path.exists("blocked"):
        time.sleep(0.01)
    sys.exit(3)

os.set_blocking(1, False)
written = 0
while select.select([], [1], [], 0.5)[1] or written < int(sys.argv[1]):
    try:
        written += os.write(1, f"{LINE}\n".encode())
    except BlockingIOError:
        continue
os.set_blocking(1, True)
open("blocked", "w").close()
while True:
    print(LINE)
