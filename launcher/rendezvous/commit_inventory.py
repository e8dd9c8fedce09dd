"""Which commits the nodes hold between them, and which of those is the best. No I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.commit_messages import (
    NODES_PER_PAGE,
    Commit,
    CommitStatus,
    Holding,
    Resume,
    Save,
    Sources,
    sources_key,
)

_SOURCES_LISTED = 8


@dataclass
class _Copies:
    """Where a commit's parts are."""

    commit: Commit
    own: dict[int, list[str]] = field(default_factory=dict)
    shared: dict[int, list[str]] = field(default_factory=dict)  # by the number of parts
    with_all: list[str] = field(default_factory=list)  # some of those that have every node's own

    def holders(self, node_rank: int) -> list[str]:
        return [*self.own.get(node_rank, ()), *self.with_all][:_SOURCES_LISTED]

    def add(self, holding: Holding, source: str) -> None:
        if holding.has_all and len(self.with_all) < _SOURCES_LISTED:
            self.with_all.append(source)
        for node_rank in holding.node_ranks:
            self.own.setdefault(node_rank, []).append(source)
        if holding.shared_parts:
            self.shared.setdefault(holding.shared_parts, []).append(source)

    @property
    def missing_ranks(self) -> list[int]:
        return [
            rank for node, ranks in enumerate(self.commit.nodes) if not self.holders(node) for rank in ranks
        ]

    @property
    def is_whole(self) -> bool:
        return bool(self.shared) and (bool(self.with_all) or len(self.own) == len(self.commit.nodes))

    @property
    def survives_a_loss(self) -> bool:
        shared = [source for sources in self.shared.values() for source in sources]
        own = map(self.holders, range(len(self.commit.nodes)))
        return all(len(set(sources)) > 1 for sources in [shared, *own])


class Inventory:
    """All that the nodes hold. Each status comes with its node's "host:port"."""

    def __init__(self, statuses: Iterable[tuple[str, CommitStatus]], damaged: Collection[str]) -> None:
        self._damaged = damaged
        self._anywhere: dict[str, _Copies] = {}
        self._in_memory: dict[str, _Copies] = {}
        self._on_disk: dict[str, _Copies] = {}
        for source, status in statuses:
            for holding in status.holdings:
                for found in (self._anywhere, self._on_disk if holding.on_disk else self._in_memory):
                    if (name := holding.commit.name) not in found:
                        found[name] = _Copies(holding.commit)
                    found[name].add(holding, source)
        self._best = self._newest_whole(self._anywhere.values())
        self._best_commit = self._best.commit if self._best else None
        self.last_serial = max((copies.commit.serial for copies in self._anywhere.values()), default=0)

    def _newest_whole(self, candidates: Iterable[_Copies]) -> _Copies | None:
        whole = [each for each in candidates if each.is_whole and each.commit.name not in self._damaged]
        return max(whole, key=lambda copies: copies.commit.serial, default=None)

    def resume(self) -> tuple[Resume, dict[str, Sources]] | None:
        """With the sources in pages, by their keys, since a node needs only a few."""
        if (best := self._best) is None:
            return None
        parts, shared = max(best.shared.items(), key=lambda item: len(item[1]))
        own = list(map(best.holders, range(len(best.commit.nodes))))
        pages = {
            sources_key(first): Sources(own[first : first + NODES_PER_PAGE], shared[:_SOURCES_LISTED])
            for first in range(0, len(own), NODES_PER_PAGE)
        }
        safe = self._newest_whole(each for each in self._anywhere.values() if each.survives_a_loss)
        fallback = safe.commit if safe and safe is not best else None
        return Resume(best.commit, parts, fallback), pages

    def save(self, commit: Commit | None = None) -> Save | None:
        """Of that commit while the job runs; or else of the best, since the job or a node is ending."""
        if (saved := commit or self._best_commit) is None:
            return None
        previous = self._newest_whole(
            each for each in self._on_disk.values() if each.commit.serial < saved.serial
        )
        return Save(saved.name, previous.commit.name if previous else "", with_copies=commit is None)

    def explain(self, stable: Commit | None, folder: str) -> list[str] | Failure:
        """What to tell the user of the commit to resume from, or of the lack of one."""
        best = self._best_commit
        newer = [
            each.commit for each in self._on_disk.values() if not best or each.commit.serial > best.serial
        ]
        problems = [
            f"step {commit.step} in {folder} is {'damaged' if commit.name in self._damaged else 'incomplete'}"
            for commit in newer
        ]
        # A successor may know only of an early stable commit, but nodes keep none from before the latest.
        held = [
            each.commit for each in self._in_memory.values() if stable and each.commit.serial >= stable.serial
        ]
        stable = min(held, key=lambda commit: commit.serial, default=stable)
        if stable and stable not in newer and (not best or stable.serial > best.serial):
            problems.append(f"step {stable.step} in memory is {self._loss(stable)}")
        if best:
            in_memory = self._in_memory.get(best.name)
            where = "" if in_memory and in_memory.is_whole else f", from {folder}"
            return [
                *(f"warning: {problem}" for problem in problems),
                f"resuming after step {best.step}{where}",
            ]
        if not problems:
            return []
        hint = "With --state-dir, a copy on disk outlives all nodes."
        if folder:
            hint = f"Give every node the same folder; or empty {folder} to start from step 0."
        message = f"the training state is lost: {formatting.some(problems, limit=3)}"
        return Failure("node-lost" if stable else "startup", message, EXIT_LAUNCHER, hint=hint, retry=False)

    def _loss(self, commit: Commit) -> str:
        if commit.name in self._damaged:
            return "damaged"
        missing = self._anywhere.get(commit.name, _Copies(commit)).missing_ranks
        return f"gone with the nodes that held {formatting.ranks(missing) if missing else 'it'}"
