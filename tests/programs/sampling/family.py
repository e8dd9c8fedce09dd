"""A rank that shares 100 MiB with three children, of which one computes. It fails once `fail` exists."""

import multiprocessing
import os
import time


def spin():
    while True:
        pass


def rest():
    time.sleep(600)


def train():
    while not os.path.exists("fail"):
        time.sleep(0.02)
    os.unlink("fail")
    raise ValueError("as asked")


shared = b"x" * (100 << 20)
for target in (rest, rest, spin):
    multiprocessing.get_context("fork").Process(target=target, daemon=True).start()
if table := os.environ.get("STAND_IN_GPU_PROCESSES"):
    with open(table, "a") as file:
        print(os.getpid(), file=file)
print("ready", flush=True)
train()
