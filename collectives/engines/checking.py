"""Describing the ranks' calls, for `--check-collectives` and for the error when they disagree.

A call is described by a text that holds just what must agree, or the reason why its arguments are refused.
The ranks compare a digest of this text, and exchange the text itself only when the digests differ. Both
steps are the same for every collective, so ranks in different calls still pair up.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from dlaunch.collectives.arguments import member
from dlaunch.collectives.arrays import staging
from dlaunch.collectives.arrays.buffer import HOST, Buffer
from dlaunch.collectives.engines.engine import Abort, Engine, check_op
from dlaunch.collectives.errors import PeerRefused, UsageError
from dlaunch.collectives.progress import threads_call

if TYPE_CHECKING:
    from dlaunch.collectives.engines.mpi import MPIEngine

# Of any other collective only the name and the root must agree: its headers tell the rest, faults included.
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
_GATHERS = ("all_gather", "gather")

_REFUSED = ", refused: "
_MOST_CALLS_SHOWN = 6
_MOST_SITES_SHOWN = 2
_NOT_SITES = ("dlaunch.", "torch.distributed.", "threading")
_LENGTH = struct.Struct("!I")

_signature = functools.cache(inspect.signature)


class _Call(NamedTuple):
    text: str
    site: str
    job_rank: int
    device_calls: int


class Origin(NamedTuple):
    """Where a call was made, which an error on another thread cannot find out."""

    name: str
    site: str
    device_calls: int

    @classmethod
    def here(cls, mpi: MPIEngine) -> Origin:
        return cls(threads_call.name, _site(), mpi.device_calls)


def describe(
    host: Engine, name: str, method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str:
    try:
        bound = _signature(method).bind(*args, **kwargs)
        bound.apply_defaults()
        return f"{name}({', '.join(_terms(name, bound.arguments, host.size))})"
    except Exception as fault:  # whatever an odd argument raises, the others must hear of it
        return refusal(name, fault)


def refusal(name: str, fault: BaseException) -> str:
    return f"{name}{_REFUSED}{str(fault) or type(fault).__name__}"


def current_call(reduction: tuple[int, str, str] | None, root: int | None, name: str | None = None) -> str:
    """As far as an engine knows it. `reduction` has the number of elements, the dtype and the op."""
    terms = ["{} of {}, op='{}'".format(*reduction)] if reduction else []
    return f"{name or threads_call.name}({', '.join(terms + [f'root={root}'] * (root is not None))})"


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "big") >> 1


def compare(host: Engine, text: str) -> None:
    """Every rank returns, or every rank raises. A call that all refuse alike is left to raise by itself."""
    host.agree(key_of(text), text)


def disagreement(mpi: MPIEngine, text: str, job_rank: int, origin: Origin | None = None) -> UsageError:
    """The error that shows each rank's call. All have seen the same disagreement, so all come here."""
    name, site, device_calls = origin or Origin.here(mpi)
    own = json.dumps(_Call(text, site, job_rank, device_calls)).encode()
    lengths = _gather(mpi, _LENGTH.pack(len(own)), [_LENGTH.size] * mpi.size)
    calls = [_Call(*json.loads(call)) for call in _gather(mpi, own, [_LENGTH.unpack(n)[0] for n in lengths])]
    behind = min(range(mpi.size), key=lambda rank: calls[rank].device_calls)
    if any(call.device_calls != calls[behind].device_calls for call in calls):
        mpi.abort(Abort(behind, calls[behind].device_calls))  # the others have queued what it never will
    if all(call.text == text for call in calls):
        return UsageError(f"the ranks disagree on {name}: their arrays differ in shape")
    by_peer = _REFUSED not in text and any(_REFUSED in call.text for call in calls)
    return (PeerRefused if by_peer else UsageError)(_report(calls))


def _terms(name: str, arguments: Mapping[str, Any], size: int) -> list[str]:
    terms = []
    root = member(arguments["root"], "root", size) if "root" in arguments else None
    if name in _REDUCTIONS or name in _GATHERS:
        spec = staging.inspect(arguments["x"])[2]
        if "axis" in arguments:
            spec = spec.along(arguments["axis"], scalar_as_row=name in _GATHERS)
        terms.append(_array(spec, any_length=name in _GATHERS))
        if name in _REDUCTIONS:
            check_op(arguments["op"], spec.dtype)
            terms.append(f"op='{arguments['op']}'")
        if "axis" in arguments:
            terms.append(f"axis={spec.axis}")
    if root is not None:
        terms.append(f"root={root}")
    if arguments.get("async_op"):
        terms.append("async_op=True")
    return terms


def _array(spec: staging.ArraySpec, *, any_length: bool) -> str:
    shape = ["*" if any_length and axis == spec.axis else str(n) for axis, n in enumerate(spec.shape)]
    place = "" if spec.device == HOST else f" on {spec.device.partition(':')[0]}"
    return f"{spec.dtype.name} of shape ({', '.join(shape)}{',' * (len(shape) == 1)}){place}"


def _gather(host: Engine, own: bytes, lengths: Sequence[int]) -> list[bytes]:
    everything = bytearray(sum(lengths))
    host.all_gather(Buffer.over(own), Buffer.over(everything), lengths)
    return [bytes(everything[start:stop]) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _site() -> str:
    """The innermost line that is not dlaunch's, nor torch's on the way to it."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_NOT_SITES):
        frame = frame.f_back
    if not (place := (frame.f_code.co_filename, frame.f_lineno) if frame else threads_call.called_at):
        return "an unknown line"
    path, line = place
    with suppress(OSError):  # the working directory may be gone
        path = path.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{line}"


def _report(calls: Sequence[_Call]) -> str:
    makers: dict[str, list[int]] = {}
    for rank, call in enumerate(calls):
        makers.setdefault(call.text, []).append(rank)
    # The commonest call first, then the odd ones.
    groups = sorted(makers.items(), key=lambda group: -len(group[1]))
    lines = ["the ranks disagree on a collective; all must make the same calls in the same order:"]
    for text, ranks in groups[:_MOST_CALLS_SHOWN]:
        who, in_job = _ranks(ranks), [calls[rank].job_rank for rank in ranks]
        if in_job != ranks:
            who += f" (the job's {_ranks(sorted(in_job))})"
        sites = list(dict.fromkeys(calls[rank].site for rank in ranks))
        where = ", ".join(sites[:_MOST_SITES_SHOWN]) + " and elsewhere" * (len(sites) > _MOST_SITES_SHOWN)
        lines.append(f"  {who} at {where}: {text}")
    if rest := sorted(rank for _, ranks in groups[_MOST_CALLS_SHOWN:] for rank in ranks):
        lines.append(f"  {_ranks(rest)}: yet other calls")
    return "\n".join(lines)


def _ranks(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spans}"
