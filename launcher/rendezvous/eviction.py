"""Moves the job off a node whose ranks keep failing, unless the fault proves to be the script's. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import Node


@dataclass
class Evictions:
    suspect: str = ""  # the node that was the cause of the last attempt's failure
    marked: dict[str, str] = field(default_factory=dict)  # hosts, by node id: left out where that is possible
    left_out: list[str] = field(default_factory=list)  # of the current attempt
    # The node left out just now, with its failure's rank and kind.
    fresh: tuple[str, int | None, str] | None = None
    is_script: bool = False
    # In the next attempt, the second node takes the first one's rank back.
    swap: tuple[str, str] | None = None
    has_shrunk: bool = False  # no other node took that one's place
    notes: list[str] = field(default_factory=list)

    def hear(self, node: Node | None, cause: Failure) -> None:
        """An attempt has failed. `node` ran the rank that was the cause, if one was."""
        fresh, suspect = self.fresh, self.suspect
        self.fresh, self.suspect = None, node.id if node else ""
        if node is None or self.is_script:
            return
        is_same = fresh and fresh[2] == cause.kind and (fresh[1] == cause.rank or self.has_shrunk)
        if fresh and fresh[0] in self.left_out and is_same:
            how = "come back on" if self.has_shrunk else f"followed {cause.who} to"
            self.notes.append(
                f"the failure has {how} {node.host}, so it is the script's: "
                f"{self.marked[fresh[0]]} is taken back, and no other host will be left out"
            )
            self.is_script, self.marked = True, {}
            self.swap = None if self.has_shrunk else (node.id, fresh[0])
        elif node.id == suspect:
            self.marked[node.id], self.fresh = node.host, (node.id, cause.rank, cause.kind)

    def eligible(self, nodes: Sequence[Node], needed: int) -> list[Node]:
        """Without the marked ones, but for as many as the job cannot do without."""
        marked = [node for node in nodes if node.id in self.marked]
        sound = [node for node in nodes if node.id not in self.marked]
        return [*sound, *marked[: max(0, needed - len(sound))]]

    def previous(self, node_ids: Sequence[str]) -> list[str]:
        """The nodes that have a right to each node rank."""
        return [self.swap[1] if self.swap and node_id == self.swap[0] else node_id for node_id in node_ids]

    def conclude(self, chosen: Sequence[Node], before: Sequence[str]) -> list[str]:
        """For a new attempt. Returns what to say of it."""
        ids, notes = {node.id for node in chosen}, self.notes
        self.left_out, self.notes, self.swap = [each for each in self.marked if each not in ids], [], None
        self.has_shrunk = len(chosen) < len(before)
        earlier = set(before)
        newcomers = [node.host for node in chosen if node.id not in earlier]
        for node_id in filter(earlier.__contains__, self.left_out):
            then = f"{newcomers.pop(0)} takes its place" if newcomers else "the job goes on without it"
            notes.append(f"warning: {self.marked[node_id]} was the cause twice running; {then}")
        return notes
