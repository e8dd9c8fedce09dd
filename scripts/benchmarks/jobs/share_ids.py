"""Hands two ids to all ranks, as `init()` and a later `group()` do, without starting MPI.

For each, a rank prints when it began and when it had the id, by the host's clock.
"""

from __future__ import annotations

import sys
import time
from functools import partial

from dlaunch.collectives.membership import Membership


def main() -> None:
    membership = Membership(timeout=120)
    gate = membership.user_store  # on a connection of its own: the first exchange still has to open one
    ranks, lines = tuple(range(membership.size)), []
    for name in ("first", "later"):
        expected = name.encode().ljust(128, b".")
        gate.barrier("start", membership.rank, membership.size)
        began = time.monotonic()
        received = membership.share_id(name, ranks, partial(bytes, expected))
        lines.append(f"{name}={began},{time.monotonic()};")
        if received != expected:
            sys.exit(f"rank {membership.rank} got a wrong id")
    gate.barrier("end", membership.rank, membership.size)  # a rank's exit must not slow the others
    print(*lines)


if __name__ == "__main__":
    main()
