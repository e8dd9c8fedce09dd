"""Every rank takes a ticket, waits for the file argv[2], and ends with the status in that file's suffix."""

import pathlib
import sys
import time

import dlaunch

comm = dlaunch.init()
store, gate = comm.store, pathlib.Path(sys.argv[2])
store.add("tickets", 1)
print("met as", store.compare_set("name", None, sys.argv[1].encode()).decode(), flush=True)
while not gate.exists():
    time.sleep(0.01)
store.add("tickets", 10)
store.barrier("end", comm.rank, comm.size)
print("tickets", int(store.get("tickets")), flush=True)
store.barrier("end", comm.rank, comm.size)
sys.exit(int(gate.suffix[1:]))
