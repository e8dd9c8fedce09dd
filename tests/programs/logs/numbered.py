"""Writes argv[1] numbered lines of 1 KiB: half once the file `go` is there, and the rest after argv[2]."""

import os
import sys
import time

count = int(sys.argv[1])
print("ready", file=sys.stderr)
for file, numbers in ("go", range(count // 2)), (sys.argv[2], range(count // 2, count)):
    while not os.path.exists(file):
        time.sleep(0.01)
    with open(1, "wb", closefd=False) as out:
        out.writelines(b"%-1023d\n" % number for number in numbers)
