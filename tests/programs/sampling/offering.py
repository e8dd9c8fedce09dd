"""Offers its memory on the descriptor in argv, as a rank does, then does what the next argument names."""

import os
import runpy
import sys
import threading
import time


def größe_数据():
    def rows():
        yield sys.stdin.read(
            1,
        )

    print("ready", flush=True)
    return list(rows())


class Caller:
    def __init__(self, is_last):
        self.rows = größe_数据() if is_last else None


def in_thread(lock):
    lock.acquire()


def known_places():
    (lock := threading.Lock()).acquire()
    threading.Thread(target=in_thread, args=(lock,), daemon=True).start()
    for turn in range(100):  # until the interpreter has specialised the call
        Caller(turn == 99)


def compute():
    until = time.thread_time() + 0.002
    while time.thread_time() < until:
        sum(range(100))


def release_gil():
    os.stat("/")


def mostly_computing():
    print("ready", flush=True)
    while True:
        compute()
        release_gil()


def holding_gil():
    print("ready", flush=True)
    sum(range(1 << 60))


def recurse(depth):
    return exec("recurse(depth - 1)", globals(), {"depth": depth}) if depth else None


def changing():
    """Frames, code objects and threads come and go as fast as they can."""
    print("ready", flush=True)
    while True:
        recurse(60)
        threading.Thread(target=recurse, args=(5,)).start()


access = runpy.run_path(sys.argv[1])["MemoryAccess"](int(sys.argv[2]))
globals()[sys.argv[3]]()
