"""Tells an error that came from talking to another rank from one of the rank's own.

It takes evidence that a communication library raised it: its type, the frame that raised it, or the library's
signature on an error from compiled code. Only then do its words tell a lost or late peer from a wrong call.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dlaunch.launcher.failure import frames
from dlaunch.launcher.failure.outcome import Blame
from dlaunch.launcher.failure.views import Frame
from dlaunch.launcher.frozen import dataclass

_STORE_TIMEOUT = "dlaunch.store.errors.StoreTimeout"
_GROUP_TIMEOUT = "dlaunch.collectives.errors.BootstrapTimeout"
_VICTIMS = {"dlaunch.store.errors.StoreUnavailable", "dlaunch.collectives.errors.PeerRefused"}
_TYPES = {
    "torch.distributed.DistError",
    "mpi4py.MPI.Exception",
    "dlaunch.collectives.errors.CommunicationError",
}
_MODULES = re.compile(
    r"/(torch/(distributed/(?!checkpoint/|elastic/)|nn/parallel/)|paddle/distributed/(?!checkpoint/)"
    r"|jax/(_src/distributed|experimental/multihost_utils)\.py)"
)
_OWN_MODULES = re.compile(r"/(dlaunch/torch|collectives|store)/")
_SIGNATURE = re.compile(
    r"\bgloo(/|::)|\[c10d\]|TCPStore|tcp_utils|Dist(Network|Store|Backend)Error|nccl\w+Error|WorkNCCL"
    r"|NCCL (error|communicator|WARN)|MPI\.Exception|MPIDI?_|UCX\s+ERROR|ucx function|CommunicationError"
    r"|^(\[rank\d+\]: )?RuntimeError: (Operation timed out!|Application timeout caused pair closure)$"
    r"|^dlaunch: .* failed; [NR]CCL says|\*\*\* An error occurred in Socket closed|\bmca_btl_tcp_"
)
_GONE = re.compile(
    r"connection (closed|reset|refused|was likely closed)|closed by (remote )?peer|broken pipe|socket closed"
    r"|remote process exited|ncclRemoteError|communicator was aborted|endpoint timeout|process failed"
    r"|UCX\s+ERROR|OFI .*failed|TCP (receive|send) error"
    r"|TIMEOUT self_rank",  # how Paddle's gloo says that the connection was closed
    re.IGNORECASE,
)
_LATE = re.compile(
    r"(?<!connection )timed out(?! or was interrupted)"  # that one refuses a second try
    r"|(wait|socket|connect|operation|application|group's) ?timeout\b"
    r"|ExecutionTimeout|failed to pass monitoredBarrier|DEADLINE_EXCEEDED",
    re.IGNORECASE,
)
_PEER_INTERRUPTED = re.compile(r"rank \d+ (was interrupted|gave up waiting) in a call")
_HANDLES_CALL = re.compile(r"CommunicationError: (\w+) .*timed out after")
_PRINTED_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)(?:\n(?:\[rank\d+\]: )?    +(.*))?')
_PRINTED_CALL = re.compile(r"OpType=(\w+)")
_PRINTED_GROUP = re.compile(r"\(the group has ranks ([\d, -]+)\)")

_TORCH_LIMIT = "init_process_group(timeout=timedelta(...)), or new_group(timeout=...) for that group"
_PADDLE_LIMIT = "new_group(timeout=timedelta(...)), or FLAGS_stop_check_timeout for Paddle's store"
_JAX_LIMIT = "jax.distributed.initialize(initialization_timeout=SECONDS)"
_GROUP_LIMIT = "dlaunch.init(timeout=SECONDS)"
_STORE_LIMIT = "the call's timeout=SECONDS"
_WAIT_LIMIT = "the timeout given to the call or to its store, else init_process_group(timeout=timedelta(...))"


@dataclass(frozen=True)
class PeerError:
    blame: Blame
    call: str
    stack: list[Frame]
    limit: str  # where its timeout is set
    peers: tuple[int, ...] = ()  # the ranks that the call involved, if known


def in_exception(chain: Sequence[Mapping[str, Any]]) -> PeerError | None:
    """`chain` has an exception, and then those that it restates."""
    for link in chain:
        if blame := _blame(link):
            stack, types = frames.build(link["stack"]), link["types"]
            call, limit = _call_in(stack), _limit_for(stack)
            if call in ("wait", "monitored_barrier"):  # they take a timeout of their own
                named = _HANDLES_CALL.search(link["message"])
                call, limit = named[1] if named else call, _WAIT_LIMIT
            if _GROUP_TIMEOUT in types:
                limit = _GROUP_LIMIT if limit == _WAIT_LIMIT else limit
            elif _STORE_TIMEOUT in types and limit == _WAIT_LIMIT:
                limit = _STORE_LIMIT
            peers = tuple(peer for peer in link["peers"] if isinstance(peer, int))
            return PeerError(blame, call, stack, limit, peers or _group_in(link["message"]))
    return None


def in_output(
    last_words: Sequence[str], tail: Sequence[str], stack: Sequence[Frame] = ()
) -> PeerError | None:
    """Of a rank that ended without an exception that we saw: a program, or under a library's watchdog."""
    for line in last_words:
        if _SIGNATURE.search(line) and (blame := _by_words(line)):
            where = list(stack) or printed_stack(tail)
            named = _PRINTED_CALL.search(line)
            call = named[1].lower() if named else _call_in(where)
            peers = _group_in(line)
            return PeerError(blame, call, where, _TORCH_LIMIT if named else _limit_for(where), peers)
    return None


def printed_stack(lines: Sequence[str]) -> list[Frame]:
    """That of the last traceback in these lines."""
    last = "\n".join(lines).rpartition("Traceback (most recent call last):")
    found = _PRINTED_FRAME.findall(last[2]) if last[1] else []
    texts = {(file, int(line)): text for file, line, _, text in found}  # this host may not have the files
    stack = frames.build(place[:3] for place in reversed(found))
    return [dataclasses.replace(frame, text=texts[frame.file, frame.line][:160]) for frame in stack]


def _group_in(text: str) -> tuple[int, ...]:
    """Our back end names it, since an error that comes through torch's C++ keeps only its text."""
    group = _PRINTED_GROUP.search(text)
    pairs = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", group[1]) if group else []
    return tuple(rank for first, last in pairs for rank in range(int(first), int(last or first) + 1))


def _blame(link: Mapping[str, Any]) -> Blame | None:
    types, message = link["types"], link["message"]
    if _VICTIMS.intersection(types):
        return "victim"
    if _GROUP_TIMEOUT in types:  # unless it waited for servers, by their addresses
        return None if any(isinstance(peer, str) for peer in link["peers"]) else "timed-out"
    if _STORE_TIMEOUT in types:
        return "timed-out"
    raised_in = link["stack"][0][0] if link["stack"] else ""
    is_signed = link["native"] and "builtins.OSError" not in types and _SIGNATURE.search(message)
    is_from_library = _TYPES.intersection(types) or _MODULES.search(raised_in) or is_signed
    return _by_words(message) if is_from_library else None


def _by_words(text: str) -> Blame | None:
    if _PEER_INTERRUPTED.search(text):
        return "victim"
    return "peer-gone" if _GONE.search(text) else "timed-out" if _LATE.search(text) else None


def _call_in(stack: Sequence[Frame]) -> str:
    """The library's function that the script called."""
    for frame in stack:
        if frame.function == "_engine_run_backward":
            return "backward"
        is_ours = frame.is_library and _OWN_MODULES.search(frame.file)
        if (is_ours or _MODULES.search(frame.file)) and frame.function != "wrapper":
            return frame.function
    return "a call"


def _limit_for(stack: Sequence[Frame]) -> str:
    for folder, limit in (("/paddle/", _PADDLE_LIMIT), ("/jax/", _JAX_LIMIT), ("/torch/", _TORCH_LIMIT)):
        if any(frame.is_library and folder in frame.file for frame in stack):
            return limit
    return _WAIT_LIMIT
