"""As sitecustomize.py: a health check's last all-reduce makes the file $HANG_FILE, and never ends."""

import os
import sys
import time

words = sys.orig_argv
across = (
    os.environ.get("GROUP_WORLD_SIZE") == "2" and words[-1].endswith(".all_reduce") and "dlaunch" not in words
)
if across or (os.environ["HANG_ON"] == "one node" and "forkserver" in words):
    open(os.environ["HANG_FILE"], "w").close()
    time.sleep(100)
