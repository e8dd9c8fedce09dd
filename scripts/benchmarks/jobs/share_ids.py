"""Hands two ids to all ranks, as `init()` and a later `group()` do, without starting MPI.

For each, a rank prints when it began and when it had the id, by the host's clock.
"""

from __future__ import annotations

import sys
import time
from functools import partial

from dlaunch.collectives.bootstrap.unified import GroupSpec
from dlaunch.collectives.context import RankContext


def main() -> None:
    context = RankContext()
    context.join(timeout=120)
    gate = context.user_store  # on a connection of its own: the first exchange still has to open one
    ranks, lines = tuple(range(context.size)), []
    for name in ("first", "later"):
        expected = name.encode().ljust(128, b".")
        gate.barrier("start", context.rank, context.size)
        began = time.monotonic()
        received = context.share_id(GroupSpec(name, ranks, 120), partial(bytes, expected))
        lines.append(f"{name}={began},{time.monotonic()};")
        if received != expected:
            sys.exit(f"rank {context.rank} got a wrong id")
    gate.barrier("end", context.rank, context.size)  # a rank's exit must not slow the others
    print(*lines)


if __name__ == "__main__":
    main()
