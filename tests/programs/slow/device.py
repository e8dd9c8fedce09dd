"""Endless steps. Hosts wait for a pretend device in `item`; rank 2 mostly works instead."""

import os
import time

import dlaunch
from dlaunch.collectives.progress import progress


class Loss:
    def __getattr__(self, name):
        return time.sleep  # native, as a tensor's methods are


def prepare():
    time.sleep(0.018)


progress.on_device, loss = True, Loss()
for _ in dlaunch.State({}).steps(100_000):
    if os.environ["RANK"] == "2":
        prepare()
        loss.item(0.002)
    else:
        loss.item(0.02)
