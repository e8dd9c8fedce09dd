"""Waits for the file argv[1], if one is named, between joining and using its world."""

import os
import sys
import time

import dlaunch

comm = dlaunch.init(timeout=60)
os.write(1, b"joined\n")
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
places = comm.all_gather_object(f"{os.uname().nodename}:{comm.local_rank}/{comm.local_size}")
if comm.rank == 0:
    print(f"world={','.join(places)};")
