"""Fills the store in every attempt, says how much went in, and then waits to be told how to end."""

import contextlib
import itertools
import os
import sys
import time

import dlaunch
from dlaunch.store import StoreError, StoreTimeout

restarts, first_size = os.environ["TORCHELASTIC_RESTART_COUNT"], int(sys.argv[1])
comm, stored, names = dlaunch.init(), 0, map(str, itertools.count())
for size in (first_size, 1000, 0):
    try:
        while True:
            comm.store.set(next(names), bytes(size))
            stored += size
    except StoreError as error:
        refusal = error
with contextlib.suppress(StoreTimeout):  # a full store refuses no wait
    comm.store.get("absent", timeout=0.01)
print(f"restart {restarts} stored {stored} bytes: {refusal}")
while not os.path.exists(f"fail-{restarts}"):
    time.sleep(0.02)
raise ValueError("try again")
