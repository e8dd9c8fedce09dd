"""As sitecustomize.py: a health check's last all-reduce makes the file $HANG_FILE, and never ends."""

import os
import sys
import time

words = sys.orig_argv
is_all_reduce = words[-1].endswith(".all_reduce") and "dlaunch" not in words
if is_all_reduce and (os.environ["HANG_ON"] == "one node" or os.environ.get("GROUP_WORLD_SIZE") == "2"):
    open(os.environ["HANG_FILE"], "w").close()
    time.sleep(100)
