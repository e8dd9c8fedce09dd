"""A finding as one sentence, and as entries of the report."""

from __future__ import annotations

from dlaunch.launcher import formatting
from dlaunch.launcher.rank_names import RankNames
from dlaunch.launcher.slow.rules import Suspicion
from dlaunch.launcher.slow.stacks import Place
from dlaunch.launcher.steps.figures import SlowRank

_MOST_ENTRIES = 64  # of one host
_IN_TURN = {
    "function": "the extra time is in the script's own code, as when batches differ in size",
    "data": "the extra time goes to waiting for data",
    "gc": "the extra time goes to Python's garbage collector, which pauses each rank at a different step",
}


def describe(one: Suspicion, place: Place | None, names: RankNames) -> tuple[str, list[SlowRank]]:
    clock = " on the host" if one.is_host_time else ""
    if one.kind == "data-bound":
        share = f"{one.work / one.usual:.0%} of each step of {_time(one.usual)}{clock}"
        return f"all ranks mostly wait for data: {share}{_loader(place)}", []
    amount = f"{_more(one.excess)} ({_time(one.work)} a step{clock}, against {_time(one.usual)})"
    if one.kind == "in turn":
        return f"a different rank slows each step: the slowest works {amount}; {_IN_TURN[one.cause]}", []
    host, ranks = formatting.printable(one.host), names.describe(*one.ranks)
    where, cause = _cause(one, place)
    if one.cause == "gpu":
        text = f"{ranks} on {host} slows the job: {cause}, to {1 / one.work:.0%} of a usual rank's clock"
    elif one.kind == "host":
        text = f"host {host} slows the job: its {ranks} work {amount}; {cause}"
    else:
        text = f"{ranks} on {host} slows the job: it works {amount}; {cause}"
    known = "" if one.cause == "function" and not place else one.cause
    excess = round(one.excess, 2)
    ((offset, role), slow), *_ = names.by_world(one.ranks[:_MOST_ENTRIES]).items()
    return text, [SlowRank(rank, one.host, excess, where, known, role, offset) for rank in slow]


def _cause(one: Suspicion, place: Place | None) -> tuple[str, str]:
    """In a few words, and as a clause."""
    if one.cause == "gpu":
        return f"a GPU throttled by {one.detail}", f"its GPU is throttled by {one.detail}"
    if one.cause == "data":
        where = place.text if place else "waiting for data"
        return where, f"the extra time goes to waiting for data{_loader(place)}"
    if one.cause == "cpu" and one.detail:
        return "a CPU quota", "the extra time goes to being throttled by a CPU quota"
    if one.cause == "cpu":
        return "waiting for a CPU", "the extra time goes to waiting for a CPU that something else is using"
    if one.cause == "gc":
        return "the garbage collector", "the extra time goes to Python's garbage collector"
    if place:
        return place.text, f"the extra time goes to {_called(place)}"
    return "", "no one place stands out, and `dlaunch profile` shows them all"


def _loader(place: Place | None) -> str:
    if place is None:
        return ""
    return f", while {'a DataLoader worker' if place.in_worker else 'the DataLoader'} is in {_called(place)}"


def _called(place: Place) -> str:
    return f"{place.text}, called by {place.caller}" if place.caller else place.text


def _more(excess: float) -> str:
    if excess < 2:
        return f"{excess:.0%} longer than a usual rank"
    return f"{excess + 1:.{0 if excess > 9 else 1}f} times as long as a usual rank"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1}f} ms"
