"""A rank that broadcasts an id and enters a barrier, round after round.

Rank 0 prints, by process id, the packets that each sent to the port argv[1] in a round, on average.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections import Counter

import dlaunch

ROUNDS = 200


def packets_sent(port: str) -> Counter[str]:
    """As the kernel counts them, so with heartbeats and bare acknowledgements."""
    table = subprocess.check_output(["ss", "-HOtinp", "state", "established", f"dport = :{port}"], text=True)
    counts: Counter[str] = Counter()
    for pid, packets in re.findall(r"pid=(\d+).* segs_out:(\d+)", table):
        counts[pid] += int(packets)
    return counts


def main() -> None:
    comm = dlaunch.init()
    store, rank = comm.store, comm.rank
    store.barrier("ready", rank, comm.size)
    before = packets_sent(sys.argv[1]) if rank == 0 else Counter()
    for key in map(str, range(ROUNDS)):
        if rank == 0:
            store.set(key, key.encode())
        elif store.get(key) != key.encode():
            sys.exit(f"rank {rank} got a wrong id")
        store.barrier("met", rank, comm.size)
    if rank == 0:
        sent = packets_sent(sys.argv[1]) - before
        print(json.dumps({pid: packets / ROUNDS for pid, packets in sent.items()}, separators=",:"))
    store.barrier("counted", rank, comm.size)


if __name__ == "__main__":
    main()
