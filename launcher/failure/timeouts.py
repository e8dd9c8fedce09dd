"""Whom a rank was waiting for when it timed out, judged by where all ranks were. No I/O."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.failure import frames, stalls
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView, described

FRAMES_SHOWN = 4
_GROUPS_SHOWN, _SUSPECTS_NAMED = 8, 3
_ALL_THERE = "Every rank had made the call: look for a slow or broken link, or for unequal numbers of calls."
_ONE_ORDER = "All ranks of a group must make the same calls in the same order."


def explain(timeout: Failure, records: Sequence[Failure]) -> Failure:
    """`timeout` is the first of `records`, which come from all nodes."""
    if (waiter := timeout.view) is None:
        return timeout
    views = [view for view in _views(records) if view.offset == waiter.offset]
    involved = [view for view in views if view.rank in timeout.ranks or not timeout.ranks]
    elsewhere = [view for view in involved if view.state == "waiting" and _call(view) != _call(waiter)]
    # A rank that has ended well may have had no part in the call.
    awaited = [view for view in involved if _is_busy(view) or (view.state == "exited" and timeout.ranks)]
    if elsewhere and not awaited:  # they may be waiting for a third rank, in another group
        awaited = [view for view in views if _is_busy(view)]
    if not (awaited or elsewhere):
        all_there = len(involved) > 1 and all(view.state == "waiting" for view in involved)
        return dataclasses.replace(timeout, hint=f"{_ALL_THERE} {timeout.hint}") if all_there else timeout

    blamed, suspects = timeout, stalls.groups(awaited)
    if len(suspects) > 1 and not timeout.ranks:  # some of them may have no part in the call
        names = [_whereabouts(group) for group in suspects[:_SUSPECTS_NAMED]]
        names += ["another rank"] * (len(suspects) > _SUSPECTS_NAMED)
        message = f"the others waited for {', or '.join(names)}, until {waiter.collective} timed out"
        hint = timeout.hint
    elif awaited:
        first = suspects[0]
        blamed = next(record for record in records if record.rank == first[0].rank)
        message = f"the others waited for {_whereabouts(first)}, until {waiter.collective} timed out"
        hint = timeout.hint
        if rest := [view for view in awaited if view not in first]:
            message += f"; {described(rest)} had not come either"
    else:
        message = f"the ranks were in different collectives, until {waiter.collective} timed out"
        hint = f"{_ONE_ORDER} {timeout.hint}"
    shown = [*awaited, *(view for view in views if view.state == "waiting")]
    error = timeout.message.partition("\n")[0]
    detail = [*_places(shown), f"{timeout.who} {'raised ' * (timeout.kind == 'exception')}{error}"]
    failure = Failure("stall", message, timeout.exit_code, detail="\n".join(detail), hint=hint, view=waiter)
    return dataclasses.replace(failure.of_rank(blamed), log=blamed.log)


def _views(records: Sequence[Failure]) -> list[RankView]:
    """One of each rank. What became of a rank after it was observed came of its being stopped."""
    views: dict[int, RankView] = {}
    for record in sorted(records, key=lambda record: record.blame != "observed"):
        if record.view:
            views.setdefault(record.view.rank, record.view)
        elif record.blame == "suspect" and record.kind == "exit" and record.rank is not None:
            gone = RankView(record.rank, record.host or "", None, "exited", 0)
            views.setdefault(record.rank, dataclasses.replace(gone, role=record.role, offset=record.offset))
    # A rank on the line where another has timed out is in that call, even if it does not show.
    calls = {
        _call(record.view): record.view.collective
        for record in records
        if record.view and record.blame == "timed-out" and record.view.stack
    }

    def as_shown(view: RankView) -> RankView:
        line = [place] if (place := frames.place(view.stack)) else []
        if view.state in ("waiting", "running") and (call := calls.get(_call(view))):
            waiting = RankView(view.rank, view.host, None, "waiting", collective=call, stack=line)
            return dataclasses.replace(waiting, role=view.role, offset=view.offset)
        return dataclasses.replace(view, stack=line) if view.state == "waiting" else view

    return [as_shown(view) for view in views.values()]


def _call(view: RankView) -> object:
    place = frames.place(view.stack)
    return (place.file, place.line) if place else view.collective


def _is_busy(view: RankView) -> bool:
    return view.state not in ("waiting", "exited")


def _whereabouts(group: Sequence[RankView]) -> str:
    hosts = formatting.some(list(dict.fromkeys(view.host for view in group)), limit=3)
    names = f"{described(group)} on {hosts}"
    if group[0].state == "exited":
        return f"{names}, which had exited with status 0"
    place = frames.place(group[0].stack)
    return f"{names}, at {place.file}:{place.line} in {place.function}" if place else names


def _places(views: Sequence[RankView]) -> list[str]:
    groups = stalls.groups(views)
    shown = [*groups[: _GROUPS_SHOWN - 1], *groups[_GROUPS_SHOWN - 1 :][-1:]]
    lines = stalls.grouped_stacks([view for group in shown for view in group], FRAMES_SHOWN)
    unshown = len(views) - sum(map(len, shown))
    return [*lines, f"{formatting.count(unshown, 'more rank')} elsewhere"] if unshown else lines
