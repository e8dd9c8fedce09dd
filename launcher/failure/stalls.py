"""Judges from all ranks' views whether the job has stalled, and on whom. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.failure import frames, workers
from dlaunch.launcher.failure.outcome import Failure, signal_name
from dlaunch.launcher.failure.views import RankView, described
from dlaunch.launcher.rank_names import is_spawned

_GROUPS_SHOWN = 4  # with their stacks
_GROUPS_NAMED = 16
_FRAMES_SHOWN = 4
# The likeliest to be holding the others up comes first.
_SUSPICION = ("stopped", "unresponsive", "debugger", "starting", "running", "finishing", "exited", "waiting")


def stalled_for(ranks: Sequence[RankView]) -> float:
    """How long some rank has waited in a collective while no rank's has advanced."""
    if not ranks or any(rank.state == "debugger" for rank in ranks):
        return 0.0
    # Spawned processes may wait for work, as long as a rank is left to give them some.
    waiters = [rank for rank in ranks if not (is_spawned(rank) or rank.has_left)] or ranks
    return min(max(rank.waited for rank in waiters), min(rank.idle for rank in ranks))


def stepless_for(ranks: Sequence[RankView]) -> float:
    """How long no rank has finished a step, while some rank's next is due."""
    ranks = [rank for rank in ranks if not is_spawned(rank)]
    return min(rank.since_step for rank in ranks) if any(rank.is_step_due for rank in ranks) else 0.0


def groups(ranks: Sequence[RankView]) -> list[list[RankView]]:
    """Ranks in the same state at the same place, the oddest group first."""
    alike: dict[object, list[RankView]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.rank):
        # dlaunch's own calls spin as they wait, so their ranks are found at any of several lines.
        telling = [frame for frame in rank.stack if not (rank.collective and frames.is_ours(frame))]
        where = tuple((frame.file, frame.line) for frame in telling)
        alike.setdefault(
            (rank.state, rank.status, rank.collective, rank.call, rank.called_at, where), []
        ).append(rank)
    return sorted(
        alike.values(), key=lambda group: (_SUSPICION.index(group[0].state), len(group), group[0].collectives)
    )


def grouped_stacks(ranks: Sequence[RankView], limit: int | None = None) -> list[str]:
    lines = []
    for group in groups(ranks):
        lines.append(f"{_names(group)}: {_doing(group[0])}")
        # A report names the call, and how dlaunch waits in it says no more.
        stack = frames.up_to_our_call(group[0].stack) if limit and group[0].collective else group[0].stack
        lines += [f"  {line}" for line in frames.render(stack, limit)]
        lines += _unfinished(group[0])
    return lines + workers.grouped_stacks(ranks, limit)


def explain(ranks: Sequence[RankView], symptom: str = "") -> Failure:
    odd, *others = groups(ranks)
    first = odd[0]
    waiters = [rank for group in others for rank in group if rank.collective]
    symptom = symptom or f"no collective has advanced for {formatting.duration(stalled_for(ranks))}"
    message = f"{symptom}: {_names(odd)} {'is' if len(odd) == 1 else 'are'} {_doing(first)}{_where(first)}"
    if waiters:
        verb = "waits" if len(waiters) == 1 else "wait"
        collectives = formatting.some(sorted({rank.collective for rank in waiters}), limit=3)
        message += f"; {described(waiters)} {verb} in {collectives}"
        if len(places := {_where(rank) for rank in waiters}) == 1 and first.collective:
            message += places.pop()
    ordered = [odd, *sorted(others, key=len, reverse=True)]
    lines = grouped_stacks([rank for group in ordered[:_GROUPS_SHOWN] for rank in group], _FRAMES_SHOWN)
    for group in ordered[_GROUPS_SHOWN:_GROUPS_NAMED]:
        lines += [f"{_names(group)}: {_doing(group[0])}{_where(group[0])}", *_unfinished(group[0])]
    if unshown := sum(map(len, ordered[_GROUPS_NAMED:])):
        lines.append(f"{formatting.count(unshown, 'more rank')} elsewhere")
    return Failure("stall", message, EXIT_TIMEOUT, detail="\n".join(lines)).of_rank(first)


def _where(rank: RankView) -> str:
    frame = frames.place(rank.stack)
    return formatting.printable(f", at {frame.file}:{frame.line} in {frame.function}") if frame else ""


def _unfinished(rank: RankView) -> list[str]:
    made = f", made at {rank.called_at.file}:{rank.called_at.line}" if rank.called_at else ""
    return [formatting.printable(f"  unfinished: {rank.call}{made}")] if rank.call else []


def _names(group: Sequence[RankView]) -> str:
    hosts = list(dict.fromkeys(formatting.printable(rank.host) for rank in group))
    programs = formatting.some(sorted({formatting.printable(rank.program) for rank in group} - {""}), limit=3)
    return f"{described(group)} on {formatting.some(hosts, limit=3)}" + (programs and f" ({programs})")


def _doing(rank: RankView) -> str:
    if rank.state == "exited":
        status = rank.status or 0
        return (
            f"gone (exited with status {status})"
            if status >= 0
            else f"gone (killed by {signal_name(-status)})"
        )
    return {
        "waiting": f"waiting in {rank.collective}",
        "debugger": "at a debugger's prompt",
        "unresponsive": "holding the GIL",
        "stopped": "stopped by a signal (SIGSTOP)",
        "finishing": "exiting, past the end of the script",
    }.get(rank.state, rank.state)
