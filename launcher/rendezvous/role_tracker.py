"""The coordinator's side of roles: when the waiting ones start, when services end, which rank restarts.

Invariants:
- A rank's restart is granted once, and only while the attempt runs. It spends one of the job's restarts.
- A rank that is refused one has failed like any other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import failures
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig
from dlaunch.launcher.rendezvous.roles import RoleOrder, RoleStatus, place
from dlaunch.launcher.rendezvous.state import JobState


class RoleTracker:
    """For one attempt. A successor learns all but the restarts again from the nodes' next statuses."""

    def __init__(self, config: RendezvousConfig, state: JobState) -> None:
        self._config, self._state = config, state
        self._listening: set[str] = set()
        self._done: set[str] = set()

    @property
    def all_listening(self) -> bool:
        return len(self._listening) == len(self._state.slots) > 0

    @property
    def all_done(self) -> bool:
        """Only services are left."""
        return len(self._done) == len(self._state.slots) > 0

    def hear(self, node_id: str, status: RoleStatus) -> list[Failure]:
        """Returns the failures that no restart of a rank mends."""
        state, limit = self._state, self._config.max_restarts
        self._listening.update([node_id] * status.listening)
        self._done.update([node_id] * status.done)
        asked = status.failed[state.restarted.get(node_id, 0) - status.restarted :]
        granted = min(len(asked), limit - state.restarts) if state.phase == "run" else 0
        if granted:
            state.spend_rank_restarts(node_id, granted)
        hint = f"It is not restarted: the job has no restart left of --max-restarts {limit}."
        return [
            dataclasses.replace(failure, hint=f"{failure.hint}\n{hint * (state.restarts >= limit)}".strip())
            for failure in asked[granted:]
        ]

    def order(self, node_id: str) -> RoleOrder:
        return RoleOrder(self.all_listening, self._state.restarted.get(node_id, 0), self._state.restarts)


def device_conflict(config: RendezvousConfig, nodes: Sequence[Node]) -> Failure | None:
    """Among the nodes of one role. `nodes` are in the order of their node ranks."""
    for role, sizes in zip(config.roles, place(config.roles, len(nodes)), strict=True):
        # A node that cannot run the role at all says why itself.
        own = [node for node, size in zip(nodes, sizes, strict=True) if size and role.name in node.devices]
        if odd := next((node for node in own if node.devices[role.name] != own[0].devices[role.name]), None):
            return failures.device_conflict(role.name, own[0], odd)
    return None
