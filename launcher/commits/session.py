"""One attempt's commits on this node: the agent's side of what client.py does in each rank.

buffers to every rank ──► all have written ──► checksums ──► a copy to the next node ──► secured
      ▲                                                                                    │
      └────────────────────── the coordinator: every node has secured it ◄─────────────────┘
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from dlaunch.launcher import codec
from dlaunch.launcher.child import channel
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.commits.holder import CommitHolder, DamagedPart
from dlaunch.launcher.commits.memory import (
    Buffer,
    Digest,
    Part,
    nodes_among,
    own_name,
    shared_name,
    shared_names,
)
from dlaunch.launcher.events import Notice
from dlaunch.launcher.rendezvous.commit_messages import (
    NODES_PER_PAGE,
    Commit,
    RanksByNode,
    Resume,
    Secured,
    Sources,
    sources_key,
)
from dlaunch.launcher.rendezvous.commit_tracker import different_steps
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import StoreError
from dlaunch.store.address import join_host_port
from dlaunch.store.retry import Deadline, backoff, persist


class CommitSession:
    def __init__(
        self, holder: CommitHolder, assignment: Assignment, channels: Mapping[int, ChildChannel], tasks: Tasks
    ) -> None:
        self._holder, self._assignment, self._channels, self._tasks = holder, assignment, channels, tasks
        self._store, self._closed = holder.job_store().prefixed(assignment.key_prefix), threading.Event()
        self._ranks = range(assignment.first_rank, assignment.first_rank + assignment.nproc)
        self._origin = assignment.key_prefix.replace("/", "-")
        self._serial = assignment.first_serial
        self._interval = assignment.resume.commit.interval if assignment.resume else 1
        self._opened: set[int] = set()
        self._restored: set[int] = set()
        self._told: set[tuple[int, str]] = set()
        self._buffers: dict[str, Buffer] = {}  # that ranks may be writing to
        self._written: dict[int, ChildMessage] = {}
        self._reads: dict[str, asyncio.Future[ChildMessage | Part]] = {}
        self._sources: dict[str, Sources] = {}  # the pages that have been read
        self._reading_sources = asyncio.Lock()
        self._buddy: str | None = "" if assignment.nnodes > 1 else None  # its address, once that is known
        self._summed, self._copied = asyncio.Event(), asyncio.Event()
        self._summed.set()
        self._copied.set()
        kept = (assignment.resume.commit, assignment.resume.fallback) if assignment.resume else ()
        holder.memory.drop(lambda commit: commit not in kept)
        self._nodes = RanksByNode(assignment.layout)
        holder.nnodes = assignment.nnodes
        copied_here = self._nodes[assignment.node_rank - 1]
        self._in_use = {*map(own_name, copied_here), *(n for rank in self._ranks for n in self._names(rank))}
        holder.memory.keep_free(self._in_use)
        holder.own_node_rank[self._origin] = assignment.node_rank
        self._held_before = {name for held in holder.memory if held.commit in kept[:1] for name in held.parts}

    def obey(self) -> None:
        """The holder's latest order."""
        order = self._holder.order
        if order.attempt != self._assignment.attempt:
            return
        if order.stable >= self._serial:
            self._serial, self._interval, self._written = order.stable + 1, order.interval, {}
            self._holder.memory.keep_free(self._in_use)
            for rank in self._ranks:
                self._give_buffers(rank)
        flags = {"pause": order.pause, "over": order.over, "refused": order.refusal}
        for rank, event in [(rank, event) for rank in self._opened for event in flags if flags[event]]:
            if (rank, event) not in self._told:
                self._told.add((rank, event))
                self._send(rank, event, reason=order.refusal)

    async def settle(self, *, with_copy: bool) -> None:
        await (self._copied if with_copy else self._summed).wait()

    def close(self) -> None:
        """Only once no process of the attempt is left, since one might write to its buffers."""
        self._closed.set()
        while self._buffers:
            self._holder.memory.give_back(*self._buffers.popitem())

    def _names(self, rank: int) -> tuple[str, str]:
        return own_name(rank), shared_name(rank - self._ranks.start, len(self._ranks))

    def _send(self, rank: int, event: str, fds: Sequence[int] = (), **fields: Any) -> None:
        with contextlib.suppress(OSError):  # it has died, which the supervisor hears of
            channel.send(self._channels[rank].socket, {"event": event, **fields}, fds)

    def hear(self, rank: int, message: ChildMessage) -> None:
        match message.get("do"):
            case "open" if rank in self._opened:
                self._send(
                    rank, "refused", reason="this rank has made a State already, and can have only one"
                )
            case "open":
                self._open(rank)
            case "read":
                self._tasks.start(self._read(rank, message["part"]))
            case "restored":
                self._restored.add(rank)
                if len(self._restored) == len(self._ranks):
                    self._tasks.start(self._on_restored())
            case "commit":
                self._written[rank] = message
                if len(self._written) == len(self._ranks):
                    self._on_all_written()

    # Starting and restoring

    def _open(self, rank: int) -> None:
        assignment, resume = self._assignment, self._assignment.resume
        if not self._opened:
            self._holder.listen()
            self._holder.update(attempt=assignment.attempt, secured=None)
            if self._buddy is not None:
                self._tasks.start(self._announce_port())
            if not resume and assignment.attempt:
                self._holder.publish(Notice("starting from step 0: no commit has been complete yet"))
            elif not resume and (folder := self._holder.folder):
                self._holder.publish(Notice(f"starting from step 0: {folder.path} holds no commit"))
        self._opened.add(rank)
        point = resume and {
            "step": resume.commit.step,
            "world_size": resume.commit.nodes.world_size,
            "shared_parts": resume.shared_parts,
        }
        self._send(rank, "opened", resume=point, interval=1)
        self._give_buffers(rank)
        self.obey()

    @property
    def _address(self) -> str:
        return join_host_port(self._assignment.address, self._holder.status.port)

    async def _announce_port(self) -> None:
        key = f"commit-holder/{self._assignment.node_rank}"
        with contextlib.suppress(StoreError):  # the rendezvous judges the store
            await in_thread(
                lambda: persist(lambda: self._store.set(key, self._address.encode()), self._closed)
            )

    async def _get(self, key: str) -> bytes:
        try:
            return await in_thread(
                lambda: persist(lambda: self._store.get(key, timeout=self._holder.patience), self._closed)
            )
        except StoreError as error:
            raise OSError(str(error)) from None

    async def _holders(self, node_rank: int) -> tuple[list[str], list[str]]:
        """Of that old node's own parts, and of the shared ones."""
        async with self._reading_sources:
            if (key := sources_key(node_rank)) not in self._sources:
                self._sources[key] = codec.loads(Sources, await self._get(key))
        return self._sources[key].own[node_rank % NODES_PER_PAGE], self._sources[key].shared

    async def _read(self, rank: int, part: str) -> None:
        if part not in self._reads:  # all of a node's ranks ask for the replicated values
            self._reads[part] = asyncio.get_running_loop().create_future()
            await self._obtain(part)
        if isinstance(found := await self._reads[part], Part):
            self._send(rank, "part", [found.buffer.fd], size=found.digest.size)
        else:
            self._send(rank, "part", **found)

    async def _obtain(self, part: str) -> None:
        resume, (kind, _, number) = self._assignment.resume, part.partition("-")
        assert resume, "a rank reads only what it was told to resume from"
        commit, index = resume.commit, int(number)
        name = own_name(index) if kind == "rank" else shared_name(index, resume.shared_parts)
        try:
            [node] = nodes_among(commit, [name]) or [self._assignment.node_rank % len(commit.nodes)]
            own, shared = await self._holders(node)
            listed = [source for source in (own if kind == "rank" else shared) if source != self._address]
            at = self._assignment.node_rank % (len(listed) or 1)  # so that nodes do not all ask the same one
            self._reads[part].set_result(
                await self._holder.obtain(commit, name, [*listed[at:], *listed[:at]])
            )
        except OSError as error:
            self._reads[part].set_result({"error": str(error)})
        except DamagedPart:  # the rank waits, and the coordinator begins again from an earlier commit
            self._holder.update(damaged=sorted({*self._holder.status.damaged, commit.name}))

    async def _on_restored(self) -> None:
        """Of what was fetched, this node's share stays. What only one node had gets a second copy."""
        resume, memory = self._assignment.resume, self._holder.memory
        assert resume, "a rank restores only what it was told to resume from"
        self._reads.clear()
        scarce = await self._find_scarce(resume) if self._buddy is not None else {}
        if not (held := memory.get(resume.commit.name)):
            return
        kept = {*self._held_before, *map(own_name, self._ranks), *shared_names(resume.shared_parts), *scarce}
        held.parts = {name: part for name, part in held.parts.items() if name in kept}
        self._holder.update()
        # Another node fetches and keeps the parts of the ranks that it now runs.
        ours = [name for name in held.parts if scarce.get(name) == self._address]
        fetched = {
            own_name(rank)
            for old in map(resume.commit.nodes.__getitem__, nodes_among(resume.commit, ours))
            if own_name(old[0]) in ours and self._runs_elsewhere(old)
            for rank in old
        }
        if names := [name for name in ours if name not in fetched]:
            with memory.reading(held):
                await self._copy(resume.commit, {name: held.parts[name] for name in names})

    def _runs_elsewhere(self, ranks: range) -> bool:
        """All on one other node."""
        if ranks[-1] >= self._nodes.world_size:
            return False
        new = self._nodes[self._nodes.locate(ranks[0])[0]]
        return new != self._ranks and ranks[-1] in new

    async def _find_scarce(self, resume: Resume) -> dict[str, str]:
        """Those parts here that only one node had as the attempt began, with its address."""
        commit, held_by = resume.commit, dict[str, list[str]]()
        held = self._holder.memory.get(commit.name)
        try:
            for node in nodes_among(commit, held.parts if held else ()) or [0]:
                own, shared = await self._holders(node)
                held_by |= dict.fromkeys(map(own_name, commit.nodes[node]), own)
                held_by |= dict.fromkeys(shared_names(resume.shared_parts), shared)
        except OSError:  # the rendezvous judges the store
            return {}
        return {name: holders[0] for name, holders in held_by.items() if len(set(holders)) == 1}

    # Committing

    def _give_buffers(self, rank: int) -> None:
        buffers = {name: self._holder.memory.take_buffer(name) for name in self._names(rank)}
        self._buffers |= buffers
        self._send(rank, "buffers", [buffer.fd for buffer in buffers.values()], interval=self._interval)

    def _on_all_written(self) -> None:
        written = self._written
        if len(steps := {message["step"] for message in written.values()}) > 1:
            for rank in self._ranks:
                self._send(rank, "refused", reason=different_steps(steps))
            return
        commit = Commit(self._serial, steps.pop(), self._origin, self._assignment.layout, self._interval)
        proposed = max(message["interval"] for message in written.values())
        sizes = {
            n: s for rank in written for n, s in zip(self._names(rank), written[rank]["sizes"], strict=True)
        }
        buffers, self._buffers = self._buffers, {}
        secured = Secured(commit, proposed, any(message["paused"] for message in written.values()))
        self._summed.clear()
        self._copied.clear()
        self._tasks.start(self._secure(secured, buffers, sizes))

    async def _secure(self, secured: Secured, buffers: dict[str, Buffer], sizes: dict[str, int]) -> None:
        def add_checksums() -> dict[str, Part]:
            return {name: Part(each, Digest.of(each.view(sizes[name]))) for name, each in buffers.items()}

        held = self._holder.memory.add(secured.commit, await in_thread(add_checksums))
        self._summed.set()
        if self._buddy is not None:
            self._holder.update()
            with self._holder.memory.reading(held):
                await self._copy(
                    secured.commit, {name: held.parts[name] for name in map(own_name, self._ranks)}
                )
        self._holder.update(secured=secured)
        self._copied.set()

    async def _copy(self, commit: Commit, parts: dict[str, Part]) -> None:
        buddy = (self._assignment.node_rank + 1) % self._assignment.nnodes
        deadline, pauses = Deadline(self._holder.patience), backoff(0.05, 1.0)
        while True:
            try:
                self._buddy = self._buddy or (await self._get(f"commit-holder/{buddy}")).decode()
                return await self._holder.copy_to(self._buddy, commit, parts)
            except OSError as error:
                if not deadline.left:
                    where, self._buddy = self._buddy or f"node {buddy}", None
                    text = (
                        f"warning: cannot copy commits to {where}: {error}. In this attempt, the state would"
                    )
                    return self._holder.publish(
                        Notice(f"{text} not survive the loss of node {self._assignment.node_rank}")
                    )
            await asyncio.sleep(next(pauses))
