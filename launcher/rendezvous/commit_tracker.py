"""The coordinator's side of commits: which is stable, which to save, and which to resume from. No I/O.

Invariants:
- A commit is stable once every node has secured it. Until the next one is, no node lets go of it.
- All ranks resume from one commit, which is whole. If one was stable and none is whole now, the job fails.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.commit_messages import (
    Commit,
    CommitOrder,
    CommitStatus,
    Holding,
    Resume,
    Save,
    Secured,
    Sources,
)
from dlaunch.launcher.rendezvous.state import JobState

_SOURCES_LISTED = 8


@dataclass
class _Copies:
    """Where a commit's parts are."""

    commit: Commit
    own: dict[int, list[str]] = field(default_factory=dict)
    shared: dict[int, list[str]] = field(default_factory=dict)  # by the number of parts

    def add(self, holding: Holding, source: str) -> None:
        for node_rank in holding.node_ranks:
            self.own.setdefault(node_rank, []).append(source)
        if holding.shared_parts:
            self.shared.setdefault(holding.shared_parts, []).append(source)

    @property
    def missing_ranks(self) -> list[int]:
        return [rank for node, ranks in enumerate(self.commit.nodes) if node not in self.own for rank in ranks]

    @property
    def is_whole(self) -> bool:
        return bool(self.shared) and len(self.own) == len(self.commit.nodes)


class Inventory:
    """All that the nodes hold. `statuses` are by each node's "host:port"."""

    def __init__(self, statuses: Mapping[str, CommitStatus], damaged: Collection[str]) -> None:
        self._damaged = damaged
        self._anywhere: dict[str, _Copies] = {}
        self._in_memory: dict[str, _Copies] = {}
        self._on_disk: dict[str, _Copies] = {}
        for source, status in statuses.items():
            for holding in status.holdings:
                for found in (self._anywhere, self._on_disk if holding.on_disk else self._in_memory):
                    found.setdefault(holding.commit.name, _Copies(holding.commit)).add(holding, source)
        self._best = self._newest_whole(self._anywhere.values())
        self.last_serial = max((copies.commit.serial for copies in self._anywhere.values()), default=0)

    def _newest_whole(self, candidates: Iterable[_Copies]) -> _Copies | None:
        whole = [each for each in candidates if each.is_whole and each.commit.name not in self._damaged]
        return max(whole, key=lambda copies: copies.commit.serial, default=None)

    def resume(self) -> tuple[Resume, Sources] | None:
        if (best := self._best) is None:
            return None
        parts, shared = max(best.shared.items(), key=lambda item: len(item[1]))
        own = [best.own[node_rank][:_SOURCES_LISTED] for node_rank in range(len(best.own))]
        return Resume(best.commit, parts), Sources(own, shared[:_SOURCES_LISTED])

    def save(self, commit: Commit | None = None) -> Save | None:
        """Of that commit while the job runs; or else of the best, since the job or a node is ending."""
        if (saved := commit or (self._best and self._best.commit)) is None:
            return None
        previous = self._newest_whole(each for each in self._on_disk.values() if each.commit.serial < saved.serial)
        return Save(saved.name, previous.commit.name if previous else "", with_copies=commit is None)

    def explain(self, stable: Commit | None, folder: str) -> list[str] | Failure:
        """What to tell the user of the commit to resume from, or of the lack of one."""
        best = self._best and self._best.commit
        newer = [each.commit for each in self._on_disk.values() if not best or each.commit.serial > best.serial]
        problems = [
            f"step {commit.step} in {folder} is {'damaged' if commit.name in self._damaged else 'incomplete'}"
            for commit in newer
        ]
        if stable and stable not in newer and (not best or stable.serial > best.serial):
            problems.append(f"step {stable.step} in memory is {self._loss(stable)}")
        if best:
            in_memory = self._in_memory.get(best.name)
            where = "" if in_memory and in_memory.is_whole else f", from {folder}"
            return [*(f"warning: {problem}" for problem in problems), f"resuming after step {best.step}{where}"]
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


class CommitTracker:
    """Follows one attempt. A status costs constant work, unless it makes a commit stable."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._secured: dict[str, Secured] = {}
        self._serials: Counter[int] = Counter()
        self._saving: set[str] = set()
        self._stable, self._interval, self._refusal = state.resume.commit.serial if state.resume else 0, 1, ""
        self.is_used = self.is_over = self.wants_pause = self.has_paused = False

    @property
    def is_saving(self) -> bool:
        return bool(self._saving)

    def hear(self, node_id: str, status: CommitStatus) -> Commit | None:
        """From a node of the attempt. Returns the commit that has become stable, if one has."""
        (self._saving.add if status.is_saving else self._saving.discard)(node_id)
        if status.attempt != self._state.attempt:
            return None
        self.is_used = True
        if (secured := status.secured) is None or secured == (before := self._secured.get(node_id)):
            return None
        self._secured[node_id] = secured
        self._serials += Counter([secured.commit.serial])
        self._serials -= Counter([before.commit.serial] if before else [])
        if len(self._secured) < len(self._state.slots) or min(self._serials) <= self._stable:
            return None
        return self._advance(min(self._serials))

    def _advance(self, serial: int) -> Commit | None:
        at = [each for each in self._secured.values() if each.commit.serial == serial]
        if len(steps := sorted({each.commit.step for each in at})) > 1:
            self._refusal = different_steps(steps)
            return None
        # A node is ahead only if our predecessor told it of this commit, and all must hear the same interval.
        told = [each.commit.interval for each in self._secured.values() if each.commit.serial > serial]
        self._stable, self._interval = serial, max(told or [each.proposed_interval for each in at])
        self.has_paused = any(each.paused for each in at)
        return at[0].commit

    def order(self) -> CommitOrder | None:
        state = self._state
        if not (self.is_used or self._stable or state.save):
            return None
        flags = self.wants_pause, self.is_over
        return CommitOrder(state.attempt, self._stable, self._interval, *flags, self._refusal, state.save)


def different_steps(steps: Iterable[int]) -> str:
    return f"the ranks have committed after different steps ({formatting.ranges(steps)}); all must do so alike"
