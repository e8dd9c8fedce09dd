"""Talks, waits for the file `go`, and ends. Rank 1 fails in every attempt before number argv[1]."""

import os
import sys
import time

rank, attempt = os.environ["RANK"], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(f"out {rank} attempt {attempt}")
print(f"err {rank} attempt {attempt}", file=sys.stderr)
while not os.path.exists("go"):
    time.sleep(0.01)
if attempt < int(sys.argv[1]):
    if rank == "1":
        raise ValueError("bad \x1b[2Jbatch [bold]")
    time.sleep(60)
for number in range(2000):
    print(f"line {number} of {rank}")
print(f"last of {rank}", end="")
