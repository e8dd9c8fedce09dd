"""Whether a rank's main thread waits for other ranks, in which call, and for whom.

The evidence is the callable that the thread is in, and the libraries' own records. Calls that have Python
frames of torch's or Paddle's are told by those frames, in the agent, so also of a rank that cannot answer.
"""

from __future__ import annotations

import os
import re
import sys

from . import torch_progress
from .callee import UNKNOWN, Call, attribute, current_call, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    Wait = dict[str, Any]

_MPI_CALLS = re.compile(
    r"barrier|bcast|(all)?reduce|reduce_scatter(_block)?|(neighbor_)?((all)?gatherv?|alltoall[vw]?)|scatterv?"
    r"|(ex)?scan|s?send|recv|sendrecv(_replace)?|m?probe|wait(all|any|some)?|split(_type)?|dup|fence|merge"
    r"|create(_cart|_group|_intercomm|_graph|_dist_graph(_adjacent)?)?|(read|write)(_at)?_all|init(_thread)?",
    re.IGNORECASE,
)
# No other library has native methods of these names.
_ONLY_MPI = re.compile(
    r"[Bb]arrier|[Bb]cast|[Aa]ll(reduce|gatherv?|toall[vw]?)|Recv|Send|Wait|[Ww]ait(all|any|some)"
)
# The position and the keyword of the other rank.
_MPI_PEERS = {"recv": (1, "source"), "probe": (0, "source"), "send": (1, "dest"), "ssend": (1, "dest")}
# No member can complete one of these before all have made the call.
_NEEDS_ALL = re.compile(
    r"barrier|all_?reduce|all_?gather(_object|_into_tensor)?|split|init|group", re.IGNORECASE
)
# A device runs collectives in the background, so the rank waits wherever it next needs a result.
_DEVICE_SYNC = re.compile(r"item|cpu|tolist|numpy|float|.*synchronize")
_TORCH_WAITERS = ("torch.autograd", "torch.nn.parallel", "torch.distributed", "torch.futures")
_OURS = ("dlaunch.collectives.", "dlaunch.torch.", "dlaunch.store.")


def find(frame: FrameType, ours: str | None, *, on_device: bool, is_still: bool) -> Wait | None:
    """`ours` is the call that dlaunch has under way, on any thread. MPI is asked for peers only once
    the thread `is_still`.

    A wait has a "name". It may have "peers" (ranks in the job), "needs_all" of them, have been "called_at"
    another line, and be a "guess".
    """
    frames = _beyond_stdlib(frame)
    if frames and _module(frames[0]).startswith(_OURS):
        if not ours:
            return None
        wait = _in_ours(frames, ours)
        return wait if wait.get("peers") or "called_at" not in wait else {**wait, **_on_another_thread(ours)}
    call = current_call(frame)
    if call and _is_mpi(call):
        return _in_mpi(call, is_still)
    if call and _is_handle_wait(call, frame):
        return {"name": ours or "wait"}
    if _module(frame).startswith(_TORCH_WAITERS) or (call and _has_type(call.receiver, "torch", "Future")):
        name = frame.f_code.co_name if _module(frame).startswith("torch.") else "wait"
        name = "the gradient all-reduce of backward" if name == "_engine_run_backward" else name
        if ours:
            return {**_on_another_thread(ours), "name": name if "backward" in name else ours}
        if torch_progress.may_be_under_way():
            return {"name": name, "guess": True}
    if ours and _awaits_thread(frame):
        return _on_another_thread(ours)
    if on_device and call and _DEVICE_SYNC.fullmatch(call.name):
        return {"name": "a collective on the device", "guess": True}
    return None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _beyond_stdlib(frame: FrameType | None) -> list[FrameType]:
    """From the innermost frame that is not of the standard library, outwards."""
    frames: list[FrameType] = []
    while frame:
        if frames or _module(frame).partition(".")[0] not in sys.stdlib_module_names:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _has_type(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


# dlaunch's own calls. Their frames hold all that is wanted, so the calls themselves spend nothing on it.


def _in_ours(frames: list[FrameType], name: str) -> Wait:
    wait: Wait = {"name": name, "needs_all": bool(_NEEDS_ALL.fullmatch(name))}
    members, peer = (), None
    for frame in frames:
        if not _module(frame).startswith(_OURS):
            break
        local = variables(frame)
        owner = local.get("self", UNKNOWN)
        if frame.f_code.co_name in ("send", "recv"):
            peer = local.get("src", local.get("dst", peer))
        if (called_at := attribute(owner, "called_at")) is not UNKNOWN:  # an asynchronous call's handle
            wait |= {"called_at": called_at, "needs_all": False}
        if _has_type(owner, "dlaunch", "MessageWork"):
            wait["peers"] = _members(owner._comm, owner._peer)
        if frame.f_code.co_name == "form_group":
            members = members or local["ranks"]
        for value in (*local.values(), attribute(owner, "_group")):
            if _has_type(value, "dlaunch", "Group") or _has_type(value, "dlaunch", "GroupSpec"):
                members = members or value.ranks
    if members and "peers" not in wait:
        wait["peers"] = list(members) if peer is None or name not in ("send", "recv") else [members[peer]]
    return wait if wait.get("peers") else {**wait, "needs_all": False}


def _on_another_thread(name: str) -> Wait:
    for frame in sys._current_frames().values():
        frames = _beyond_stdlib(frame)
        is_in_call = frames and _module(frames[0]).startswith("dlaunch.collectives.")
        if is_in_call and (wait := _in_ours(frames, name)).get("peers"):
            return wait
    return {"name": name, "guess": True}


def _awaits_thread(frame: FrameType | None) -> bool:
    while frame and _module(frame) in ("threading", "concurrent.futures._base"):
        if frame.f_code.co_name in ("join", "result", "_shutdown"):
            return True
        frame = frame.f_back
    return False


# Other libraries' native calls


def _is_mpi(call: Call) -> bool:
    if "mpi4py.MPI" not in sys.modules or not _MPI_CALLS.fullmatch(call.name):
        return False
    if call.function is UNKNOWN:  # MPI spins as it waits, where a socket or a pipe sleeps
        return bool(_ONLY_MPI.fullmatch(call.name)) or (
            call.name in ("recv", "send", "wait") and _main_spins()
        )
    owner = getattr(call.function, "__objclass__", call.function)
    return getattr(owner, "__module__", "") == "mpi4py.MPI"


def _main_spins() -> bool:
    try:
        with open(f"/proc/self/task/{os.getpid()}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] == b"R"
    except OSError:
        return False


def _in_mpi(call: Call, is_still: bool) -> Wait:
    if not is_still or not _has_type(call.receiver, "mpi4py", "Intracomm"):
        return {"name": call.name}
    position, keyword = _MPI_PEERS.get(call.name.lower(), (-1, ""))
    peer = call.arguments.get(position, call.arguments.get(keyword))
    peers = _members(call.receiver, peer if type(peer) is int and peer >= 0 else None)
    return {"name": call.name, "peers": peers, "needs_all": bool(peers and _NEEDS_ALL.fullmatch(call.name))}


def _members(comm: Any, only: int | None) -> list[int] | None:
    """Their ranks in the job."""
    mpi = sys.modules["mpi4py.MPI"]
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:  # this thread may not call MPI
        return None
    group, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    try:
        return list(mpi.Group.Translate_ranks(group, range(group.size) if only is None else [only], world))
    finally:
        group.Free()
        world.Free()


def _is_handle_wait(call: Call, frame: FrameType) -> bool:
    """Of an asynchronous call of torch's or Paddle's. The standard library's waits have Python frames."""
    if call.name != "wait":
        return False
    if call.function is UNKNOWN:
        in_use = torch_progress.entered()[0] > 0 or "paddle.distributed" in sys.modules
        return (
            in_use
            and _module(frame).partition(".")[0] not in sys.stdlib_module_names
            and _module(frame) != "torch.futures"
        )
    return _has_type(call.receiver, "torch", "Work") or _has_type(call.receiver, "paddle", "task")
