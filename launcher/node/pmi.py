"""PMI-1, the protocol by which MPICH's family of MPIs asks a launcher for its peers."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable

from dlaunch.launcher.node.waits import in_thread
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.store import Store, StoreTimeout, StoreUnavailable

_VALUE_LIMIT = 1024
_MAPPING_LIMIT = 900  # MPICH reads a reply, with its other words, into 1,024 bytes
_LINE_LIMIT = 1 << 16
_EXCHANGE_WAIT = 5.0
_RETRY_PAUSE = 0.2


def segment_prefixes(kvsname: str) -> list[str]:
    """How MPICH's files in /dev/shm begin: it names them by the FNV-1a hash of the kvsname."""
    digest = 2166136261
    for byte in kvsname.encode():
        digest = ((digest ^ byte) * 16777619) & 0xFFFFFFFF
    return [f"mpich_shm_{digest:x}_", f"mpich_vci_{digest:x}_"]


def process_mapping(layout: list[list[int]]) -> str:
    blocks, first = [], 0
    for nodes, nproc in layout:
        blocks.append(f"({first},{nodes},{nproc})")
        first += nodes
    return f"(vector,{','.join(blocks)})"


class PmiServer:
    """Serves one attempt's local ranks. At each barrier, what they put reaches the others by the store."""

    def __init__(
        self, keys: Store, kvsname: str, place: Assignment, nproc: int, on_abort: Callable[[int, int], None]
    ) -> None:
        self._keys, self._kvsname, self._place, self._nproc, self._on_abort = (
            keys,
            kvsname,
            place,
            nproc,
            on_abort,
        )
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        self._values: dict[str, str] = {}
        self._unpublished: dict[str, str] = {}
        self._barriers = 0
        self._exchange: asyncio.Task[None] | None = None
        self.waiting: dict[int, float] = {}  # local ranks in the barrier, and since when
        if len(mapping := process_mapping(place.layout)) <= _MAPPING_LIMIT:
            self._values["PMI_process_mapping"] = mapping

    def attach(self, local_rank: int) -> socket.socket:
        """Returns the rank's end."""
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._sockets[local_rank] = ours
        self._loop.add_reader(ours, self._read, local_rank, bytearray())
        return theirs

    def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
        for local_rank in list(self._sockets):
            self._detach(local_rank)

    def _detach(self, local_rank: int) -> None:
        sock = self._sockets.pop(local_rank)
        self._loop.remove_reader(sock)
        sock.close()

    def _read(self, local_rank: int, buffer: bytearray) -> None:
        try:
            data = self._sockets[local_rank].recv(_LINE_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, buffer[:] = (buffer + data).split(b"\n")
        for line in lines:
            if reply := self._answer(local_rank, _parse(line.decode("latin-1"))):
                self._reply(local_rank, reply)
        if not data or len(buffer) > _LINE_LIMIT:
            self._detach(local_rank)

    def _reply(self, local_rank: int, reply: str) -> None:
        if sock := self._sockets.get(local_rank):
            with contextlib.suppress(OSError):
                sock.send(f"cmd={reply}\n".encode("latin-1"))

    def _answer(self, local_rank: int, request: dict[str, str]) -> str:
        match request.get("cmd"):
            case "init":
                refused = int(request.get("pmi_version") != "1")
                return f"response_to_init pmi_version=1 pmi_subversion=1 rc={-refused}"
            case "get_maxes":
                return f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_VALUE_LIMIT}"
            case "get_appnum":
                return "appnum rc=0 appnum=0"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._kvsname}"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._place.world_size}"
            case "put":
                key = request.get("key", "")
                self._values[key] = self._unpublished[key] = request.get("value", "")
                return "put_result rc=0"
            case "get" if request.get("key") in self._values:
                return f"get_result rc=0 value={self._values[request['key']]}"
            case "get":
                return "get_result rc=-1 msg=key_not_found"
            case "barrier_in":
                self._enter_barrier(local_rank)
            case "finalize":
                return "finalize_ack rc=0"
            case "abort":
                code = request.get("exitcode", "")
                self._on_abort(local_rank, int(code) if code.removeprefix("-").isdecimal() else 1)
            case "endcmd":  # the last line of a request to spawn
                return "spawn_result rc=-1 msg=not_supported_by_dlaunch"
            case str(command):
                return f"{command.removesuffix('_name')}_result rc=-1 msg=not_supported_by_dlaunch"
        return ""

    def _enter_barrier(self, local_rank: int) -> None:
        self.waiting[local_rank] = self._loop.time()
        if len(self.waiting) == self._nproc:
            self._exchange = self._loop.create_task(self._pass_barrier())

    async def _pass_barrier(self) -> None:
        """It lasts as long as the slowest rank takes to get here; the watch for stalls covers that."""
        own, self._unpublished = json.dumps(self._unpublished).encode(), {}
        self._barriers += 1
        keys = [f"pmi/{self._barriers}/{node_rank}" for node_rank in range(self._place.nnodes)]

        def exchange() -> list[bytes]:
            self._keys.set(keys[self._place.node_rank], own)
            return self._keys.multi_get(keys, timeout=_EXCHANGE_WAIT)

        published = None
        while published is None:
            try:
                published = await in_thread(exchange)
            except (StoreTimeout, StoreUnavailable):
                await asyncio.sleep(_RETRY_PAUSE)
        for values in published:
            self._values.update(json.loads(values))
        waiting, self.waiting = self.waiting, {}
        for local_rank in waiting:
            self._reply(local_rank, "barrier_out rc=0")


def _parse(line: str) -> dict[str, str]:
    if line == "endcmd":
        return {"cmd": line}
    head, has_value, value = line.partition(" value=")  # a value may hold spaces
    words = dict(word.split("=", 1) for word in head.split() if "=" in word)
    return {**words, "value": value} if has_value else words
