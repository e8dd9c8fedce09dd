"""Whether a rank's main thread waits for other ranks, in which call, and for whom.

The evidence is the callable that the thread is in, and the libraries' own records. Calls that have Python
frames of torch's or Paddle's are told by those frames, in the agent, so also of a rank that cannot answer.
"""

from __future__ import annotations

import itertools
import os
import re
import sys

from . import torch_progress
from .callee import UNKNOWN, Call, attribute, current_call, variables
from .threads import current_frames, past_timers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

    Wait = dict[str, Any]

MPI_CALLS = re.compile(
    r"barrier|bcast|(all)?reduce|reduce_scatter(_block)?|(neighbor_)?((all)?gatherv?|alltoall[vw]?)|scatterv?"
    r"|(ex)?scan|s?send|recv|sendrecv(_replace)?|m?probe|wait(all|any|some)?|split(_type)?|dup|fence|merge"
    r"|create(_cart|_group|_intercomm|_graph|_dist_graph(_adjacent)?)?|(read|write)(_at)?_all|init(_thread)?"
    r"|spawn(_multiple)?|disconnect",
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
_ARRAYS, _TORCH_QUEUE = "dlaunch.collectives.arrays.", "dlaunch.torch.work_queue"


def find(frame: FrameType, ours: str | None, *, on_device: bool, may_call_mpi: bool) -> Wait | None:
    """`ours` is the call that dlaunch has begun last, on any thread, if it is still under way.

    A wait has a "name". It may have "peers" (ranks in the job), "needs_all" of them, and have been
    "called_at" another line. It "is_counted" if dlaunch's counter tells of its end. It "may_end" without
    any peer, by a timeout for example, and then says nothing against one that has left. It "is_remote" if
    its communicator reaches beyond the rank's world.
    """
    if wait := _in_ours(frame, ours):
        return wait
    call = current_call(frame)
    if call and _is_mpi(call):
        return _in_mpi(call, may_call_mpi)
    if call and _is_handle_wait(call, frame):
        return {"name": "wait", "may_end": bool(call.arguments) or call.function is UNKNOWN}
    if _module(frame).startswith(_TORCH_WAITERS) or (call and _has_type(call.receiver, "torch", "Future")):
        name = frame.f_code.co_name if _module(frame).startswith("torch.") else "wait"
        name = "the gradient all-reduce of backward" if name == "_engine_run_backward" else name
        if wait := _of_torch_thread(ours):
            return {**wait, "name": name} if "backward" in name else wait
        if torch_progress.may_be_under_way():
            return {"name": name, "may_end": True}
    if wait := _of_awaited_thread(frame, ours):
        return wait
    if on_device and call and _DEVICE_SYNC.fullmatch(call.name):
        return {"name": "a collective on the device", "may_end": True}
    return None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield (frame := past_timers(frame))
        frame = frame.f_back


def is_stdlib(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names


def _has_type(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(package) for kind in type(value).__mro__)


# dlaunch's own calls. Their frames hold all that is wanted, so the calls themselves spend nothing on it.


def _in_ours(innermost: FrameType | None, latest: str | None) -> Wait | None:
    beyond_stdlib = itertools.filterfalse(is_stdlib, _outwards(innermost))
    frames = list(itertools.takewhile(lambda frame: _module(frame).startswith(_OURS), beyond_stdlib))
    if all(_module(frame).startswith("dlaunch.store.") for frame in frames):
        return None
    wait: Wait = {"is_counted": True}
    name, members, peer = None, (), None
    for frame in frames:
        local, function = variables(frame), frame.f_code.co_name
        owner = local.get("self", UNKNOWN)
        if function == "run_beside":  # `latest` may be another thread's
            name = name or local["name"]
        elif function in ("send", "recv"):
            peer = local.get("src", local.get("dst", peer))
        elif function == "form_group":
            members = members or local["ranks"]
        elif function == "wait" and (called_at := attribute(owner, "called_at")) is not UNKNOWN:  # a handle
            wait["called_at"] = called_at
            wait["may_end"] = bool(local.get("timeout") or attribute(owner, "timeout") not in (UNKNOWN, None))
            if _has_type(owner, "dlaunch", "MessageWork"):
                name, peer = owner._name, owner._peer
            elif _has_type(owner, "dlaunch", "QueuedWork"):
                return {**wait, **(_of_torch_thread(latest) or {"may_end": True}), "name": owner.name}
        for value in (*local.values(), attribute(owner, "_group")):
            if _has_type(value, "dlaunch", "Group") or _has_type(value, "dlaunch", "GroupSpec"):
                members = members or value.ranks
    if not (name := name or latest):
        return None
    # These wait for a library or a device, however long that takes.
    if name == "close" or (name == "init" and not members) or _module(frames[0]).startswith(_ARRAYS):
        wait["may_end"] = True
    if members:
        wait["peers"] = [members[peer]] if peer is not None and name in ("send", "recv") else list(members)
        wait["needs_all"] = "called_at" not in wait and bool(_NEEDS_ALL.fullmatch(name))
    return {**wait, "name": name}


def _of_torch_thread(latest: str | None) -> Wait:
    """The call that the thread of one of our back end's groups is in."""
    waits = []
    for frame in current_frames().values():
        path = [(_module(each), each.f_code.co_name) for each in _outwards(frame)]
        is_in_call = (_TORCH_QUEUE, "_serve") in path and (_TORCH_QUEUE, "_watched") in path
        if is_in_call and (wait := _in_ours(frame, latest)):
            waits.append(wait)
    if len(waits) > 1:  # it is not known which is awaited, but a call that needs all must end some time
        return next((wait for wait in waits if wait.get("needs_all")), {**waits[0], "may_end": True})
    return waits[0] if waits else {}


def _of_awaited_thread(frame: FrameType, latest: str | None) -> Wait | None:
    """The call of the very thread whose end, or whose future's result, `frame` waits for."""
    threads = current_frames()
    for each in itertools.takewhile(is_stdlib, _outwards(frame)):
        place = _module(each), each.f_code.co_name
        if place == ("threading", "_shutdown"):
            awaited = [thread.ident for thread in sys.modules["threading"].enumerate() if not thread.daemon]
        elif place == ("threading", "join"):
            awaited = [variables(each)["self"].ident]
        elif place == ("concurrent.futures._base", "result"):
            future = variables(each)["self"]
            awaited = [ident for ident, other in threads.items() if _works_on(other, future)]
        else:
            continue
        wait = next(filter(None, (_in_ours(threads.get(ident), latest) for ident in awaited)), None)
        has_timeout = variables(each).get("timeout") is not None
        return {**wait, "may_end": True} if wait and has_timeout else wait
    return None


def _works_on(frame: FrameType, future: object) -> bool:
    return any(
        attribute(variables(each).get("self"), "future") is future
        for each in _outwards(frame)
        if (_module(each), each.f_code.co_name) == ("concurrent.futures.thread", "run")
    )


# Other libraries' native calls


def _is_mpi(call: Call) -> bool:
    if "mpi4py.MPI" not in sys.modules or not MPI_CALLS.fullmatch(call.name):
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


def _in_mpi(call: Call, may_call_mpi: bool) -> Wait:
    # It may wait for the disk, or for a program to start.
    if _has_type(call.receiver, "mpi4py", "File") or call.name.startswith("Spawn"):
        return {"name": call.name, "may_end": True}
    if not may_call_mpi or not _has_type(call.receiver, "mpi4py", "Intracomm"):
        return {"name": call.name, "is_remote": _has_type(call.receiver, "mpi4py", "Intercomm")}
    position, keyword = _MPI_PEERS.get(call.name.lower(), (-1, ""))
    peer = call.arguments.get(position, call.arguments.get(keyword))
    peers = _members(call.receiver, peer if type(peer) is int and peer >= 0 else None)
    if peers and sys.modules["mpi4py.MPI"].UNDEFINED in peers:  # it was merged with another world
        return {"name": call.name, "is_remote": True}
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
        return in_use and not is_stdlib(frame) and _module(frame) != "torch.futures"
    return _has_type(call.receiver, "torch", "Work") or _has_type(call.receiver, "paddle", "task")
