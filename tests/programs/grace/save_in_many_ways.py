"""Rank 0 fails once all are ready. Each saves in the way that argv names for it, for over 3 s."""

import atexit
import os
import signal
import sys
import threading
import time
from pathlib import Path

rank, ways = int(os.environ["RANK"]), sys.argv[1:]
way, told = ways[rank], threading.Event()


def save():
    time.sleep(600 if way == "endless" else 4.5)
    print("saved:", way)


def on_term(*_):
    told.set()
    if way == "deaf-handler":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if way in ("handler", "deaf-handler", "endless"):
        save()
    if way != "flag":
        sys.exit()


if way == "atexit":
    atexit.register(save)
elif way == "thread":
    threading.Thread(target=save).start()
elif way == "ignore":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
else:
    signal.signal(signal.SIGTERM, on_term)
if way in ("atexit", "thread"):  # it is ready once its script has ended
    threading.Thread(target=lambda: (threading.main_thread().join(), Path(f"ready{rank}").touch())).start()
else:
    Path(f"ready{rank}").touch()
if rank == 0:
    while not all(Path(f"ready{other}").exists() for other in range(1, len(ways))):
        time.sleep(0.01)
    raise ValueError("bad batch")
if way not in ("atexit", "thread"):
    try:
        while not told.is_set():
            time.sleep(0.05)
    finally:
        if way in ("flag", "finally"):
            save()
