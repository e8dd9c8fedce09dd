"""Requests and their answers. No I/O."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, groupby

LINE_LIMIT = 1 << 16
BARRIER_OUT = b"cmd=barrier_out rc=0\n"
FINALIZE_ACK = b"cmd=finalize_ack rc=0\n"
INIT_REFUSED = b"cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1 msg=rank_has_started_mpi\n"

_VALUE_LIMIT = 1024
_MAPPING_LIMIT = 900  # MPICH reads a reply, with its other words, into 1,024 bytes

Block = tuple[int, int, int]  # the first node, how many nodes, and the consecutive ranks on each


@dataclass(frozen=True)
class WorldAttributes:
    """What MPI tells a rank of its world, beyond its size."""

    program_sizes: tuple[int, ...] = ()  # the ranks of each program in turn, if there are several
    universe_size: int | None = None  # None: MPI_UNIVERSE_SIZE is not set
    values: Mapping[str, str] = field(default_factory=dict)  # from whoever spawned it

    def appnum(self, rank: int) -> int:
        return bisect_right(list(accumulate(self.program_sizes)), rank)


def segment_prefixes(kvsname: str) -> list[str]:
    """How MPICH's files in /dev/shm begin.

    It names them by a hash of the kvsname. After 5.0 it adds how often the process has started MPI.
    """
    digests = [_fnv1a(name.encode()) for name in (kvsname, f"{kvsname}-1")]
    return [f"mpich_{kind}_{digest:x}_" for digest in digests for kind in ("shm", "vci")]


def _fnv1a(data: bytes) -> int:
    digest = 2166136261
    for byte in data:
        digest = ((digest ^ byte) * 16777619) & 0xFFFFFFFF
    return digest


def blocks(nodes: Iterable[int]) -> list[Block]:
    """Each rank's node, in PMI's short form."""
    found: list[Block] = []
    for node, ranks in groupby(nodes):
        nproc = len(list(ranks))
        if found and (found[-1][0] + found[-1][1], found[-1][2]) == (node, nproc):
            found[-1] = found[-1][0], found[-1][1] + 1, nproc
        else:
            found.append((node, 1, nproc))
    return found


class Responder:
    """Answers one job's requests. Whoever gets `on_barrier` sends BARRIER_OUT once all ranks are in.

    With `on_get`, it forgets puts at each barrier, and leaves the reply to that for a key which it lacks.
    """

    def __init__(
        self,
        kvsname: str,
        attributes: WorldAttributes,
        layout: list[Block],
        on_barrier: Callable[[int], None],
        on_abort: Callable[[int, int], None],
        on_get: Callable[[int, str], None] | None = None,
    ) -> None:
        self._kvsname, self._attributes = kvsname, attributes
        self._on_barrier, self._on_abort, self._on_get = on_barrier, on_abort, on_get
        self.values = dict(attributes.values)
        self.unpublished: dict[str, str] = {}
        self.starts: Counter[int] = Counter()  # by rank: a shell script may run several MPI programs in turn
        self.running: set[int] = set()  # the ranks that have begun MPI_Init, and not ended MPI_Finalize
        # Which ranks share a node. Without this, MPICH compares host names.
        mapping = "(vector," + ",".join(f"({first},{nodes},{nproc})" for first, nodes, nproc in layout) + ")"
        if len(mapping) <= _MAPPING_LIMIT:
            self.values["PMI_process_mapping"] = mapping

    def reply(self, rank: int, line: bytes | bytearray) -> bytes:
        """What to send back for one line, which may be nothing."""
        answer = self._answer(rank, _parse(line.decode("latin-1")))
        return f"cmd={answer}\n".encode("latin-1") if answer else b""

    def publish(self) -> dict[str, str]:
        """What the ranks have put since the last barrier."""
        put, self.unpublished = self.unpublished, {}
        for key in put:
            self.values.pop(key, None)
        if not self._on_get:
            self.values.update(put)
        return put

    def _answer(self, rank: int, request: dict[str, str]) -> str:
        match request.get("cmd"):
            case "init":
                self.starts[rank] += 1
                self.running.add(rank)
                refused = int(request.get("pmi_version") != "1")
                return f"response_to_init pmi_version=1 pmi_subversion=1 rc={-refused}"
            case "get_maxes":
                return f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_VALUE_LIMIT}"
            case "get_appnum":
                return f"appnum rc=0 appnum={self._attributes.appnum(rank)}"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._kvsname}"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._attributes.universe_size or -1}"
            case "put":
                self.unpublished[request.get("key", "")] = request.get("value", "")
                return "put_result rc=0"
            case "get":
                key = request.get("key", "")
                value = self.unpublished.get(key, self.values.get(key))
                if value is not None or not self._on_get:
                    return _get_result(value)
                self._on_get(rank, key)
            case "barrier_in":
                self._on_barrier(rank)
            case "finalize":
                self.running.discard(rank)
                return "finalize_ack rc=0"
            case "abort":
                code = request.get("exitcode", "")
                self._on_abort(rank, int(code) if code.removeprefix("-").isdecimal() else 1)
            case str(command):
                return f"{command}_result rc=-1 msg=not_supported_by_dlaunch"
        return ""


def get_reply(value: str | None) -> bytes:
    return f"cmd={_get_result(value)}\n".encode("latin-1")


def _get_result(value: str | None) -> str:
    return "get_result rc=-1 msg=key_not_found" if value is None else f"get_result rc=0 value={value}"


def is_init(line: bytes | bytearray) -> bool:
    return _parse(line.decode("latin-1")).get("cmd") == "init"


def _parse(line: str) -> dict[str, str]:
    head, has_value, value = line.partition(" value=")  # a value may hold spaces
    words = dict(word.split("=", 1) for word in head.split() if "=" in word)
    return {**words, "value": value} if has_value else words
