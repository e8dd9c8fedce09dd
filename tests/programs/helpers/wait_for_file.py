"""Runs until there is a file called "go", but for a restart, which ends at once."""

import os
import time

print("pid", os.getpid())
while not os.path.exists("go") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(0.01)
