"""FOLDER: mounts ever larger file systems there and on /dev/shm, and prints the checks of each."""

import json
import subprocess
import sys

from dlaunch.launcher.health.host import Setting, storage

checks = storage.shared_memory, storage.disk, storage.fast_collectives
for options in ("size=1m", "size=64m", "size=1g", "ro"):
    for folder in ("/dev/shm", sys.argv[1]):
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
    setting = Setting(2, log_dir=f"{sys.argv[1]}/not/yet")
    print(json.dumps([vars(check(setting)) for check in checks]))
