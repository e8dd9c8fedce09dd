"""Requests and their answers. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby

LINE_LIMIT = 1 << 16
BARRIER_OUT = b"cmd=barrier_out rc=0\n"
FINALIZE_ACK = b"cmd=finalize_ack rc=0\n"
INIT_REFUSED = b"cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1 msg=rank_has_started_mpi\n"

_VALUE_LIMIT = 1024
_MAPPING_LIMIT = 900  # MPICH reads a reply, with its other words, into 1,024 bytes

Block = tuple[int, int, int]  # the first node, how many nodes, and the consecutive ranks on each


def segment_prefixes(kvsname: str) -> list[str]:
    """How MPICH's files in /dev/shm begin: it names them by the FNV-1a hash of the kvsname."""
    digest = 2166136261
    for byte in kvsname.encode():
        digest = ((digest ^ byte) * 16777619) & 0xFFFFFFFF
    return [f"mpich_shm_{digest:x}_", f"mpich_vci_{digest:x}_"]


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
    """Answers one job's requests. Whoever gets `on_barrier` sends BARRIER_OUT once all ranks are in."""

    def __init__(
        self,
        kvsname: str,
        size: int,
        layout: list[Block],
        on_barrier: Callable[[int], None],
        on_abort: Callable[[int, int], None],
    ) -> None:
        self._kvsname, self._size, self._on_barrier, self._on_abort = kvsname, size, on_barrier, on_abort
        self.values: dict[str, str] = {}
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
                return "appnum rc=0 appnum=0"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._kvsname}"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._size}"
            case "put":
                key = request.get("key", "")
                self.values[key] = self.unpublished[key] = request.get("value", "")
                return "put_result rc=0"
            case "get" if request.get("key") in self.values:
                return f"get_result rc=0 value={self.values[request['key']]}"
            case "get":
                return "get_result rc=-1 msg=key_not_found"
            case "barrier_in":
                self._on_barrier(rank)
            case "finalize":
                self.running.discard(rank)
                return "finalize_ack rc=0"
            case "abort":
                code = request.get("exitcode", "")
                self._on_abort(rank, int(code) if code.removeprefix("-").isdecimal() else 1)
            case "endcmd":  # the last line of a request to spawn
                return "spawn_result rc=-1 msg=not_supported_by_dlaunch"
            case str(command):
                return f"{command.removesuffix('_name')}_result rc=-1 msg=not_supported_by_dlaunch"
        return ""


def is_init(line: bytes | bytearray) -> bool:
    return _parse(line.decode("latin-1")).get("cmd") == "init"


def _parse(line: str) -> dict[str, str]:
    if line == "endcmd":
        return {"cmd": line}
    head, has_value, value = line.partition(" value=")  # a value may hold spaces
    words = dict(word.split("=", 1) for word in head.split() if "=" in word)
    return {**words, "value": value} if has_value else words
