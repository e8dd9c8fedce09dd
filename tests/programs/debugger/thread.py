"""Rank 1 stops in a thread, while its main thread prints."""

import os
import threading
import time


def load():
    item = 42
    breakpoint()
    print("loaded", item)


if os.environ["RANK"] == "1":
    (thread := threading.Thread(target=load)).start()
    while not os.path.exists("speak"):
        time.sleep(0.01)
    print("main thread")
    thread.join()
