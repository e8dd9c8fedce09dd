"""All ranks raise at one place, and none is stopped before it has."""

import os
import signal
import time
from pathlib import Path


def load():
    raise ValueError(f"bad batch {os.environ['RANK']}")


signal.signal(signal.SIGTERM, signal.SIG_IGN)
Path(f"ready-{os.environ['RANK']}").touch()
while len(list(Path().glob("ready-*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
load()
