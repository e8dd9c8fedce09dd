"""Writes to a mapped file in the folder argv[1]: a full /dev/shm, or "." after truncating the file."""

import mmap
import sys
import tempfile

with tempfile.TemporaryFile(dir=sys.argv[1]) as file:
    file.truncate(8 << 20)
    memory = mmap.mmap(file.fileno(), 0)
    if sys.argv[1] == ".":
        file.truncate(0)
    memory[:] = bytes(8 << 20)
