"""The nodes that a tolerant job went on without. A seated one is known by its first rank."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig
from dlaunch.launcher.rendezvous.state import JobState


def absent(rules: RendezvousConfig, present: Sequence[Node], fell_silent: Sequence[Node]) -> list[Failure]:
    """Those that the job begins without, each under the best name that is known."""
    claimed = {node.claimed_rank for node in present}
    silent = [node for node in fell_silent if node.claimed_rank is None or node.claimed_rank not in claimed]
    claimed |= {node.claimed_rank for node in silent}
    missing = max(0, rules.min_nodes - len(present))
    if None in claimed:
        names = [f"missing node {number + 1}" for number in range(missing)]
    else:
        expected = dict(enumerate(rules.expected_hosts))
        names = [expected.get(n, f"node rank {n}") for n in range(rules.max_nodes) if n not in claimed]
    hint = "Check that its machine is up, and that its launcher is not stopped."
    found = [
        Failure("node-lost", "it joined, then fell silent", EXIT_TIMEOUT, node.host, hint=hint)
        for node in silent
    ]
    late = f"it did not join within {formatting.duration(rules.join_timeout)}"
    hint = (
        "Start it with the same --store, --job-id and token, check that it reaches the store, "
        "or raise --join-timeout."
    )
    found += [Failure("startup", late, EXIT_TIMEOUT, name, hint=hint) for name in names]
    return found[:missing]


def seated(plan: JobState, failures: Sequence[Failure], unfinished: Collection[str]) -> list[Failure]:
    """Nodes that were lost, ranks that failed, and nodes whose ranks are still running."""
    places = plan.assignments()
    found = [failure for failure in failures if failure.rank is not None]
    for seat in plan.slots:
        rank = places[seat.id].first_rank
        if seat.id in plan.lost:
            found.append(dataclasses.replace(plan.lost[seat.id], rank=rank))
        elif seat.id in unfinished:
            found.append(Failure("stall", "it did not finish with the others", EXIT_TIMEOUT, seat.host, rank))
    return found
