"""Each step takes a ticket and meets at a barrier, until the file argv[1] exists. Then it checks."""

import pathlib
import sys
import time

import dlaunch

comm = dlaunch.init()
store, tickets, state = comm.store, [], dlaunch.State({}, every=5)
for step in state.steps(10**9):
    tickets.append(store.add("tickets"))
    if comm.rank == 0:
        store.set(f"last/{step}", b"yes" if pathlib.Path(sys.argv[1]).exists() else b"")
    store.barrier("step", comm.rank, comm.size)
    if store.get(f"last/{step}"):
        break
    if step == 10:
        print("training", flush=True)
everyones = sorted(ticket for own in comm.all_gather_object(tickets) for ticket in own)
assert everyones == list(range(1, comm.size * (step + 1) + 1)), everyones
print("all tickets are right", flush=True)
time.sleep(100)
