import os
from pathlib import Path

import accelerate

files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
inherited = b"LEFT_BEHIND" in Path("/proc/self/environ").read_bytes()
print(accelerate.RANK, files.count(accelerate.__file__), inherited)
