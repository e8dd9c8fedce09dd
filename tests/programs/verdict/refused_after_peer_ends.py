import os
import time
from pathlib import Path

import psutil

if os.environ["RANK"] == "1":
    os.symlink(str(os.getpid()), "pid")  # unlike a file, it is never seen half written
else:
    while not Path("pid").is_symlink() or psutil.pid_exists(int(os.readlink("pid"))):
        time.sleep(0.01)
    raise ConnectionRefusedError(1)
