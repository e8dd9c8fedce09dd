"""Asks a running job's nodes for pages of their output, through its store."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from dlaunch.launcher import codec
from dlaunch.launcher.control.client import JobClient, JobUnreachable, connect_to
from dlaunch.launcher.control.logs.merge import Source
from dlaunch.launcher.control.lookup import FoundJob, NoSuchJob
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.chunks import Page
from dlaunch.launcher.logs.server import PageHeader, PageRequest
from dlaunch.launcher.rendezvous import queries
from dlaunch.store import StoreError, StoreUnavailable
from dlaunch.store.housekeeping import purge
from dlaunch.store.mailbox import Mailboxes
from dlaunch.store.retry import Deadline

_FOLLOWING_PATIENCE = 1.0  # then the others go on, and its answer is taken when it comes
_ASK_AGAIN = 4.0


class Nodes(contextlib.ExitStack):
    def __init__(self, rank: str) -> None:
        super().__init__()
        self._rank, self._serials = rank, itertools.count()
        self._folder, self._cursor = f"answers/{os.urandom(6).hex()}", ""
        self._connection = self.enter_context(contextlib.ExitStack())
        self.callback(self._leave)
        self._asked: dict[str, float] = {}  # when, of those that have yet to answer
        self._heard: dict[str, float] = {}  # when last, of those that keep their output for us
        self.client: JobClient | None = None
        self.hosts: dict[str, str] = {}  # of the nodes that may answer, by their ids
        self.refusals: dict[str, str] = {}
        self.problem = ""  # why there is no client

    def find(self, found: FoundJob) -> None:
        """Connect, or learn of nodes that have joined since."""
        try:
            if self.client:
                self.client = self.client.refreshed(found)
            else:
                self.client = self._connection.enter_context(connect_to(found))
        except (JobUnreachable, StoreUnavailable) as error:
            self._disconnect(error)
            return
        except NoSuchJob:
            if not self.hosts:  # otherwise it has ended, and cleared its keys away
                raise
            return
        self.problem = ""
        self.hosts |= {node_id: node.host for node_id, node in self.client.nodes.items()}
        if (state := self.client.state) and self._heard:  # those too that have come and gone meanwhile
            self.hosts |= {slot.id: slot.host for slot in state.slots if slot.id not in state.departed}

    def answers(self, node_id: str) -> bool:
        return time.monotonic() - self._heard.get(node_id, -queries.PATIENCE) < queries.PATIENCE

    def read(self, sources: Sequence[Source], size: int) -> Iterator[tuple[Source, Page]]:
        """A page from each that answers in time."""
        by_id = {each.node_id: each for each in sources if each.node_id in self.hosts.keys() - self.refusals}
        if not (client := self.client) or not by_id:
            return
        now = time.monotonic()
        awaited = by_id.keys() - self._asked.keys()
        due = [node_id for node_id in by_id if now - self._asked.get(node_id, -_ASK_AGAIN) >= _ASK_AGAIN]
        is_urgent = any(by_id[each].is_behind or not by_id[each].has_spoken for each in awaited)
        deadline = Deadline(client.timeout if is_urgent else _FOLLOWING_PATIENCE)
        try:
            self._post(client, {each: PageRequest(by_id[each].offset, size, self._rank) for each in due})
            self._asked |= dict.fromkeys(due, now)
            while True:
                timeout = deadline.left if awaited else 0
                self._cursor, answers = Mailboxes(client.store).receive(self._box, self._cursor, timeout)
                for header, page in map(self._hear, answers):
                    source = by_id.get(header.node_id)
                    if source is None or source.offset == header.asked:
                        awaited.discard(header.node_id)
                    if source and source.offset == header.asked and not header.refusal:
                        yield source, page
                if not (awaited and deadline.left):
                    return
        except StoreUnavailable as error:
            self._disconnect(error)

    def release(self, node_ids: Sequence[str]) -> None:
        """A node that ends waits for its readers."""
        held = [node_id for node_id in node_ids if node_id in self._heard or node_id in self._asked]
        for node_id in held:
            self._heard.pop(node_id, None)
            self._asked.pop(node_id, None)
        if self.client:
            with contextlib.suppress(StoreError):
                self._post(self.client, dict.fromkeys(held, PageRequest(0, 0)))

    @property
    def _box(self) -> str:
        return f"{self._folder}/all"

    def _post(self, client: JobClient, requests: Mapping[str, PageRequest]) -> None:
        messages = []
        for node_id, request in requests.items():
            reply_to, key = f"{self._box} {next(self._serials)}", client.control_keys.get(node_id)
            proof = queries.sign(key, "logs", reply_to) if key else ""
            query = queries.Query("logs", codec.dumps(request).decode(), reply_to, proof)
            messages.append((queries.box(node_id), codec.dumps(query)))
        Mailboxes(client.store).post(messages)

    def _hear(self, answer: bytes) -> tuple[PageHeader, Page]:
        line, _, data = answer.partition(b"\n")
        header = codec.loads(PageHeader, line)
        self._asked.pop(header.node_id, None)
        if header.refusal:
            self.refusals[header.node_id] = header.refusal
        else:
            self._heard[header.node_id] = time.monotonic()
        return header, Page(header.start, header.next, header.end, chunks.decode(data)[0])

    def _disconnect(self, error: Exception) -> None:
        # A store that a node serves goes with the job. Silence may be the network, and Redis may be back.
        is_served = self.client is not None and self.client.address.startswith("tcp://")
        if is_served and isinstance(error, StoreUnavailable) and error.reason in ("gone", "refused"):
            self._heard.clear()
        self.client, self.problem = None, str(error)
        self._asked.clear()
        self._connection.close()

    def _leave(self) -> None:
        if self.client:
            with contextlib.suppress(StoreError):
                purge(self.client.store.prefixed(self._folder))
            self.release(list(self.hosts))
