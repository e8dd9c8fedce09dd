"""Says where it runs. Given "fail", its first attempt fails once there is a file called "go"."""

import os
import pathlib
import sys
import time

restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"ran on {os.uname().nodename} of {os.environ['WORLD_SIZE']} after {restarts};")
if "fail" in sys.argv and restarts == "0":
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    sys.exit(7)
