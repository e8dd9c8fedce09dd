"""Answers `dlaunch logs` through the store, a page of this node's output for each request.

The reader names the offset, so a request or an answer that is lost or repeated does no harm.
"""

from __future__ import annotations

import asyncio
import contextlib
import time

from dlaunch.launcher import codec
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.logs import chunks
from dlaunch.launcher.logs.buffer import Buffer
from dlaunch.launcher.logs.chunks import Page
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import Store
from dlaunch.store.mailbox import Mailboxes

LARGEST_PAGE = 1 << 20
_FORGOTTEN_AFTER = 600.0  # a reader may be a pager, or have been killed
# At the node's end: for a reader that is silent, and for all of them.
_PATIENCE, _LONGEST_WAIT = 5.0, 15.0


@dataclass(frozen=True)
class PageRequest:
    """A query's text. Its `reply_to` is the reader's box and a number, so that no two proofs are equal."""

    offset: int
    size: int  # 0: the reader wants no more
    rank: str = ""


@dataclass(frozen=True)
class PageHeader:
    """An answer's first line. The chunks follow."""

    node_id: str
    asked: int
    start: int = 0
    next: int = 0
    end: int = 0
    refusal: str = ""


class PageServer:
    def __init__(self, node_id: str, control_key: str, buffer: Buffer, folder: str) -> None:
        """`folder` has what is too old for the buffer, if the job is detached."""
        self._node_id, self._buffer, self._folder = node_id, buffer, folder
        self._verifier = queries.RequestVerifier(control_key)
        self._readers: dict[str, float] = {}  # when each last asked
        self._one_has_left = asyncio.Event()

    async def answer(self, store: Store, query: Query) -> None:
        request, box = codec.loads(PageRequest, query.text.encode()), query.reply_to.partition(" ")[0]
        if not self._verifier.admits(query.kind, query.reply_to, query.proof):
            refusal = codec.dumps(PageHeader(self._node_id, request.offset, refusal=queries.REFUSAL))
            await in_thread(lambda: Mailboxes(store).post([(box, refusal)] if request.size else []))
        elif request.size:
            self._readers[box] = time.monotonic()
            self._buffer.hold(box, request.offset)
            await in_thread(lambda: Mailboxes(store).post([(box, self._encode(request))]))
        else:
            self._forget(box)

    def forget_the_silent(self) -> None:
        for box, asked in list(self._readers.items()):
            if time.monotonic() - asked > _FORGOTTEN_AFTER:
                self._forget(box)

    async def wait_for_readers(self) -> None:
        """The last lines matter most, and the store may go with this node."""
        latest = time.monotonic() + _LONGEST_WAIT
        while self._readers:
            if (left := min(max(self._readers.values()) + _PATIENCE, latest) - time.monotonic()) <= 0:
                return
            self._one_has_left.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._one_has_left.wait(), left)

    def _forget(self, box: str) -> None:
        self._readers.pop(box, None)
        self._buffer.release(box)
        self._one_has_left.set()

    def _encode(self, request: PageRequest) -> bytes:
        page = self._read(
            request.offset, min(max(request.size, chunks.LEAST_PAGE), LARGEST_PAGE), request.rank
        )
        header = PageHeader(self._node_id, request.offset, page.start, page.next, self._buffer.end)
        return b"".join([codec.dumps(header), b"\n", *(chunk.encode() for chunk in page.chunks)])

    def _read(self, offset: int, size: int, rank: str) -> Page:
        start, data = self._buffer.read(offset)
        if start > offset and self._folder:
            from dlaunch.launcher.logs import files

            if (page := files.read(self._folder, offset, size, rank)).start < min(start, page.next):
                return page
        while len(data) < size and (more := self._buffer.read(start + len(data)))[1]:
            if more[0] != start + len(data):
                break
            data += more[1]
        return Page.of(start, data[:size], self._buffer.end, rank)
