"""All that one node has of the job's commits, for as long as the job runs: in memory and on disk. It hands
parts to other nodes, and fetches parts from them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

from dlaunch.launcher import formatting
from dlaunch.launcher.commits.disk import StateFolder
from dlaunch.launcher.commits.memory import CommitMemory, Digest, Part, holding_of, own_name, shared_names
from dlaunch.launcher.commits.transfer import PeerConnection, Transfer
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.events import Notice, Subscriber
from dlaunch.launcher.failure import memory
from dlaunch.launcher.rendezvous import pace
from dlaunch.launcher.rendezvous.commit_messages import Commit, CommitOrder, CommitStatus, Save
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.store import Store, StoreError, net
from dlaunch.store.retry import Deadline, backoff

_SECRET_KEY = "commit-secret"
_MOST_CONNECTIONS = 256


class DamagedPart(Exception):
    """Every copy fails its checksum."""


class CommitHolder:
    def __init__(
        self,
        config: JobConfig,
        job_store: Callable[[], Store],
        report: Callable[[CommitStatus], None],
        publish: Subscriber,
        tasks: Tasks,
    ) -> None:
        self.config, self.job_store, self._report = config, job_store, report
        self.publish, self._tasks, self._host = publish, tasks, os.uname().nodename
        self.nnodes = config.rendezvous.min_nodes  # of the latest attempt
        self.memory = CommitMemory()
        self.folder = StateFolder(config.rendezvous.state_dir) if config.rendezvous.state_dir else None
        self.status = CommitStatus()
        self.order = CommitOrder(-1)
        self.own_node_rank: dict[str, int] = {}  # by the commits' origin
        self.save_error = ""  # of the last save
        self._secret, self._connections = "", 0
        self._saving, self._saves = asyncio.Lock(), 0
        if self.folder:
            self.folder.scan()
            self.listen()

    @property
    def patience(self) -> float:
        """Long enough for the rendezvous to name a lost node first."""
        return 2 * pace.paced(self.config.rendezvous, self.nnodes).node_timeout

    def update(self, **changes: Any) -> None:
        """Tell the coordinator of these changes, and of what is held now."""
        holdings = [holding_of(held.commit, held.parts, on_disk=False) for held in self.memory]
        saved = self.folder.saved.values() if self.folder else ()
        holdings += [each.holding for each in saved]
        before, self.status = self.status, dataclasses.replace(self.status, holdings=holdings, **changes)
        if self.status != before:
            self._report(self.status)

    def obey(self, order: CommitOrder) -> None:
        before, self.order = self.order, order
        if order.save and order.save != before.save:
            self.save(order.save)
        self.memory.drop(lambda commit: commit.serial < order.stable)

    # Getting a part

    async def obtain(self, commit: Commit, name: str, sources: Sequence[str]) -> Part:
        """From memory, disk or another node, in that order. Raises DamagedPart or OSError."""
        with contextlib.suppress(DamagedPart):
            return await self._own_copy(commit, name)
        deadline, pauses, untried = Deadline(self.patience), backoff(0.05, 1.0), list(sources)
        while untried:
            source = untried.pop(0)
            try:
                return await self._fetch(source, commit, name)
            except DamagedPart:
                continue
            except OSError as error:
                if not deadline.left:
                    raise OSError(f"cannot fetch step {commit.step} from {source}: {error}") from None
                untried.append(source)
                await asyncio.sleep(next(pauses))
        raise DamagedPart

    async def _own_copy(self, commit: Commit, name: str) -> Part:
        if (held := self.memory.get(commit.name)) and (part := held.parts.get(name)):
            with self.memory.reading(held):
                if await in_thread(part.is_intact):
                    return part
        folder = self.folder
        if folder and (saved := folder.saved.get(commit.name)) and name in saved.parts:
            self._check_room(saved.parts[name].size)
            buffer = self.memory.take_buffer(name)
            if loaded := await in_thread(lambda: folder.load(commit.name, name, buffer)):
                self.memory.add(commit, {name: loaded})
                return loaded
        raise DamagedPart

    def _check_room(self, size: int) -> None:
        if size > (room := memory.room()):
            raise OSError(f"{self._host} needs {formatting.size(size)} and has {formatting.size(room)} free")

    # Between nodes

    async def copy_to(self, address: str, commit: Commit, parts: dict[str, Part]) -> None:
        with contextlib.closing(PeerConnection.to(address, await self._get_secret(), self.patience)) as peer:
            await peer.open(address)
            await peer.send(Transfer(commit, {name: part.digest for name, part in parts.items()}), parts)
            if refusal := (await peer.receive()).refusal:
                raise OSError(refusal)

    async def _fetch(self, address: str, commit: Commit, name: str) -> Part:
        with contextlib.closing(PeerConnection.to(address, await self._get_secret(), self.patience)) as peer:
            await peer.open(address)
            await peer.send(Transfer(commit, wanted=name))
            if (answer := await peer.receive()).is_damaged:
                raise DamagedPart
            if answer.refusal:
                raise OSError(answer.refusal)
            part = await self._receive_part(peer, name, answer.parts[name])
        self.memory.add(commit, {name: part})
        return part

    async def _receive_part(self, peer: PeerConnection, name: str, digest: Digest) -> Part:
        part = Part(self.memory.take_buffer(name), digest)
        if (growth := digest.size - os.fstat(part.buffer.fd).st_size) > 0:
            self._check_room(growth)
        await peer.receive_into(part.data)
        if not await in_thread(part.is_intact):
            raise OSError("what arrived fails its checksum")
        return part

    def listen(self) -> None:
        port = self.status.port
        if not port and self.config.store.url:  # or else no other node can be part of the job
            listener = net.listen("", 0)
            port = listener.getsockname()[1]
            self._tasks.start(self._accept(listener))
        self.update(port=port)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # it was reset, or descriptors have run out
                    await asyncio.sleep(0.1)
                    continue
                self._tasks.start(self._serve(sock))

    async def _serve(self, sock: socket.socket) -> None:
        self._connections += 1
        with sock, contextlib.suppress(OSError):
            if self._connections <= _MOST_CONNECTIONS:  # a real peer tries again
                peer = PeerConnection(sock, await self._get_secret(), self.patience, is_server=True)
                await peer.open()
                await self._answer(peer, await peer.receive())
        self._connections -= 1

    async def _answer(self, peer: PeerConnection, request: Transfer) -> None:
        commit, name = request.commit, request.wanted
        try:
            wanted = {name: await self._own_copy(commit, name)} if name else {}
            given = {each: await self._receive_part(peer, each, size) for each, size in request.parts.items()}
        except (DamagedPart, OSError) as error:
            await peer.send(Transfer(commit, refusal=str(error), is_damaged=isinstance(error, DamagedPart)))
            return
        with self.memory.reading(self.memory.add(commit, given)):
            self.update()
            await peer.send(Transfer(commit, {each: part.digest for each, part in wanted.items()}), wanted)

    async def _get_secret(self) -> str:
        """Whoever may use the job's store may know it."""
        if not self._secret:
            try:
                agreed = await in_thread(
                    lambda: self.job_store().compare_set(_SECRET_KEY, None, os.urandom(16))
                )
            except StoreError as error:
                raise OSError(str(error)) from None
            self._secret = (agreed or b"").hex()
        return self._secret

    # On disk

    def save(self, save: Save) -> None:
        if self.folder and (held := self.memory.get(save.name)):
            pin = contextlib.ExitStack()
            pin.enter_context(self.memory.reading(held))  # now: the next order may drop it
            self._saves += 1
            self.update(is_saving=True)
            self._tasks.start(self._save(self.folder, held.commit, dict(held.parts), save, pin))

    async def _save(
        self,
        folder: StateFolder,
        commit: Commit,
        parts: dict[str, Part],
        save: Save,
        pin: contextlib.ExitStack,
    ) -> None:
        holding, own = holding_of(commit, parts, on_disk=False), self.own_node_rank.get(commit.origin)
        nodes = sorted(holding.node_ranks, key=lambda node_rank: node_rank != own)
        lists = {
            f"node-{n}": list(map(own_name, commit.nodes[n])) for n in nodes if save.with_copies or n == own
        }
        lists |= {"shared": shared_names(holding.shared_parts)} if holding.shared_parts else {}

        def write() -> None:
            files = {each: {name: parts[name] for name in names} for each, names in lists.items()}
            folder.write(commit, files, to_the_end=save.with_copies)
            folder.scan()
            if save.previous:
                folder.remove_before(commit, keep=save.previous)
                folder.scan()

        with pin:
            async with self._saving:
                try:
                    await in_thread(write)
                    self.save_error = ""
                except OSError as error:
                    self.save_error = (
                        f"{self._host} cannot write the state to {folder.path}: {error.strerror}"
                    )
                    self.publish(Notice(f"warning: {self.save_error}"))
        if save.with_copies and not self.save_error:
            self.publish(Notice(f"step {commit.step} is saved in {folder.path}"))
        self._saves -= 1
        self.update(is_saving=self._saves > 0)

    async def rescan(self) -> None:
        """Other nodes may have written since."""
        if self.folder:
            with contextlib.suppress(OSError):
                await in_thread(self.folder.scan)
            self.update()

    async def finish_saving(self, *, without_verdict: bool) -> None:
        """Without the coordinator nobody knows which commit is whole, so all that may be are written."""
        for held in self.memory if without_verdict else ():
            self.save(Save(held.commit.name, "", with_copies=True))
        while self._saves:
            await asyncio.sleep(0)
            async with self._saving:
                pass
