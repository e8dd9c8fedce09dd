"""What the last blocks of steps suggest, and the thresholds for it.

- Ranks are compared in their own work, which takes no clock that two of them share.
- The extra work must matter beside a usual rank's work and beside the step, and the others must wait for it.
- It must come back in nearly every block, so that no single event counts.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.slow.blocks import mean_of
from dlaunch.launcher.slow.comparison import Block, Cause, time_of
from dlaunch.launcher.steps.work import RankWork

WINDOWS = (3, 6, 12, 24)  # in blocks. A long one sees through noise, and finds a collection that is rare.
_OF_WORK, _OF_STEP, _LEAST = 0.12, 0.015, 0.0008  # the extra work that matters; the last in seconds
_CODE_ERRORS, _LOADING_ERRORS = 5.0, 3.0  # standard errors. Stacks must confirm the second.
_BESIDE_OTHERS = 2.0  # over all blocks that are kept, a rank's extra work must be that many times another's
_STEADY = 0.8  # the share of blocks that must show it
_BARELY_STARVED = 0.25  # of its work: a usual rank that is starved more shows a busy machine
_STARVED, _STARVED_IF_BUSY = 3.0, 5.0  # times as much as a usual rank
_GPU_SLOWER = 1.15
_IN_TURN_BLOCKS, _IN_TURN_OF_WORK, _IN_TURN_OF_STEP, _IN_TURN_LEAST = 6, 0.25, 0.1, 0.002
_MOSTLY, _ALWAYS_BUSY = 0.5, 0.85
# For how many seconds the signs must last. One core may run the same code slower than another for a while.
_LASTS_IF_ALIKE, _LASTS_IF_STARVED, _LASTS_IF_COMMON = 15.0, 15.0, 10.0
_PLAIN_EXCESS = 1.0  # no core is that much slower


@dataclass(frozen=True)
class Suspicion:
    kind: Literal["rank", "host", "in turn", "data-bound"]
    cause: Cause
    work: float  # seconds of each step; of a GPU, its slowness
    usual: float  # the same on a usual rank; of a data-bound job, the whole step
    seconds: float  # of a step
    ranks: range = range(0)
    host: str = ""
    sampled: tuple[int, ...] = ()  # the rank whose stacks tell, and a usual one
    detail: str = ""  # "quota"; a GPU's throttles; or "workers", if only their stacks can prove it
    must_last: float = 0.0  # unless stacks show a place that is the rank's alone
    is_host_time: bool = False

    @property
    def key(self) -> tuple[str, str, range]:
        return self.kind, self.host, self.ranks

    @property
    def excess(self) -> float:
        return self.work / max(self.usual, 1e-6) - 1


def suspicions(blocks: Sequence[Block]) -> list[Suspicion]:
    """From the last blocks, the oldest first."""
    found: dict[object, Suspicion] = {}
    for size in (size for size in WINDOWS if size <= len(blocks)):
        window = blocks[-size:]
        usual = mean_of([block.usual for block in window])
        ranks = *_throttled_gpus(window), *_slow_ranks(window, usual, blocks)
        for one in (*ranks, *_data_bound(window, usual), *_in_turn(window, usual)):
            found.setdefault(one.key, one)
    hosts = {one.host for one in found.values() if one.kind == "host"}
    return [one for one in found.values() if one.kind != "rank" or one.host not in hosts]


def _slow_ranks(window: Sequence[Block], usual: RankWork, history: Sequence[Block]) -> Iterator[Suspicion]:
    usual_work = usual.work - usual.throttled  # a quota that all have makes no rank's extra work smaller
    least = max(_OF_WORK * usual_work, _OF_STEP * (usual.seconds - usual.starved - usual.throttled), _LEAST)
    appearances = Counter(key for block in window for key in block.suspects)
    for host, ranks in (key for key, count in appearances.items() if count >= WINDOWS[0]):
        pairs = [block.suspect(host, ranks) for block in window]
        fastest = [(one, block.usual) for (_, one), block in zip(pairs, window, strict=True)]
        if not (judged := _by_work(fastest, usual, least) or _by_delay(fastest, usual, least)):
            continue
        (cause, must_last), slow = judged, mean_of([one for one, _ in pairs])
        is_starved = cause == "cpu" and must_last > 0
        extra = slow.starved - usual.starved if is_starved else slow.work - usual.work
        is_host_time = window[-1].is_host_time
        if (
            usual.waiting >= extra / 2
            # A device hides the host's work for as long as it has work of its own.
            and (not is_host_time or usual.work + extra >= slow.seconds / 2)
            and (cause == "cpu" or _is_no_chance(window, history, host, ranks, cause))
        ):
            yield Suspicion(
                "host" if len(ranks) > 1 else "rank",
                cause,
                usual_work + extra,
                usual_work,
                usual.seconds,
                ranks,
                host,
                (slow.rank if slow.rank in ranks else ranks[0], *_usual_rank(window, ranks)),
                "quota" if cause == "cpu" and not is_starved else "",
                must_last,
                is_host_time,
            )


def _usual_rank(window: Sequence[Block], suspects: range) -> list[int]:
    """None in a job of one rank."""
    ranks = [*window[-1].told, *(block.usual.rank for block in window)]
    return [rank for rank in ranks if rank not in suspects][-1:]


def _by_work(
    blocks: Sequence[tuple[RankWork, RankWork]], usual: RankWork, least: float
) -> tuple[Cause, float] | None:
    """From the suspect and a usual rank in each block: the cause, and how long this must last."""
    extras = [one.work - other.work for one, other in blocks]
    if (extra := sum(extras) / len(extras)) < least:
        return None
    slow = mean_of([one for one, _ in blocks])
    causes: tuple[Cause, ...] = "function", "data", "gc", "cpu"
    cause = max(causes, key=lambda name: time_of(slow, name) - time_of(usual, name))
    own, others = time_of(slow, cause), time_of(usual, cause)
    shown = sum(time_of(one, cause) - time_of(other, cause) >= least / 2 for one, other in blocks)
    if own - others < least / 2 or shown < (WINDOWS[0] if cause == "gc" else _STEADY * len(blocks)):
        return None
    is_distinct = cause != "function" and own >= 2 * others
    if cause == "cpu" and not is_distinct:  # all have that quota
        return None
    return cause, 0.0 if is_distinct or extra >= _PLAIN_EXCESS * usual.work else _LASTS_IF_ALIKE


def _is_no_chance(
    window: Sequence[Block], history: Sequence[Block], host: str, ranks: range, cause: Cause
) -> bool:
    """Beside the mean of the others: if ranks pause in turn, a usual rank has no pause in any one block."""

    def extras(blocks: Sequence[Block]) -> tuple[float, float]:
        pairs = [block.extras(host, ranks, cause) for block in blocks]
        return sum(own for own, _ in pairs) / len(pairs), sum(others for _, others in pairs) / len(pairs)

    slow = mean_of([block.suspect(host, ranks)[0] for block in window])
    usual = mean_of([block.usual for block in window])
    noise = {
        "function": _CODE_ERRORS * math.hypot(slow.code_error, usual.code_error),
        "data": _LOADING_ERRORS * math.hypot(slow.loading_error, usual.loading_error),
    }
    (own, others), (own_so_far, others_so_far) = extras(window), extras(history)
    return own - others >= noise.get(cause, 0.0) and own_so_far >= _BESIDE_OTHERS * others_so_far


def _by_delay(
    blocks: Sequence[tuple[RankWork, RankWork]], usual: RankWork, least: float
) -> tuple[Cause, float] | None:
    is_busy = usual.starved + usual.throttled > _BARELY_STARVED * usual.work
    times = _STARVED_IF_BUSY if is_busy else _STARVED
    shown = sum(
        one.starved >= max(other.starved + least, times * (other.starved + other.throttled))
        for one, other in blocks
    )
    return ("cpu", _LASTS_IF_STARVED) if shown >= _STEADY * len(blocks) else None


def _throttled_gpus(window: Sequence[Block]) -> Iterator[Suspicion]:
    """The host cannot time its device. But in lockstep, a clock that the driver holds down slows them all."""
    last = window[-1]
    for (host, rank), gpu in last.gpus.items():
        clocks = [
            (block.usual_clock, block.gpus[host, rank].share)
            for block in window
            if (host, rank) in block.gpus
        ]
        ratios = [usual / own for usual, own in clocks if usual >= _GPU_SLOWER * own > 0]
        if len(ratios) >= _STEADY * len(window):
            ranks, slowness = range(rank, rank + 1), sum(ratios) / len(ratios)
            yield Suspicion(
                "rank", "gpu", slowness, 1.0, last.usual.seconds, ranks, host, detail=gpu.throttles
            )


def _in_turn(window: Sequence[Block], usual: RankWork) -> Iterator[Suspicion]:
    if len(window) < _IN_TURN_BLOCKS:
        return
    by_rank, by_cause = dict[int, float](), dict[Cause, float]()
    for block in window:
        for rank, lag in block.lags.items():
            by_rank[rank] = by_rank.get(rank, 0.0) + lag / len(window)
        for cause, lag in block.lag_causes.items():
            by_cause[cause] = by_cause.get(cause, 0.0) + lag / len(window)
    # The rank that lags most counts as the next one does: it may be slow, or log and save.
    *_, second, most = 0.0, 0.0, *sorted(by_rank.values())
    lag = sum(by_rank.values()) - most + second
    cause = max(by_cause, key=by_cause.__getitem__, default="function")
    # The same code takes more or less time as its core is shared, so it is allowed more on a busy machine.
    delay = usual.starved + usual.throttled
    of_work = _OF_WORK * usual.work if cause == "gc" else _IN_TURN_OF_WORK * usual.work + 1.5 * delay
    least = max(of_work, _IN_TURN_OF_STEP * usual.seconds, _IN_TURN_LEAST)
    if lag < least or most > 2 * lag or usual.waiting < lag / 4:
        return
    shown = sum(sum(block.lags.values()) >= least / 2 for block in window)
    if shown >= (WINDOWS[0] if cause == "gc" else _STEADY * len(window)):
        yield Suspicion(
            "in turn",
            cause,
            usual.work + sum(by_rank.values()),
            usual.work,
            usual.seconds,
            must_last=_LASTS_IF_COMMON,
            is_host_time=window[-1].is_host_time,
        )


def _data_bound(window: Sequence[Block], usual: RankWork) -> Iterator[Suspicion]:
    """Where all loaders are equally slow, ranks whose workers have a head start wait for the other ranks."""
    if any(block.most_loading.loading < max(_MOSTLY * block.usual.seconds, 2 * _LEAST) for block in window):
        return
    most = mean_of([block.most_loading for block in window])
    is_common = usual.loading >= _MOSTLY * usual.seconds
    yield Suspicion(
        "data-bound",
        "data",
        usual.loading if is_common else min(most.loading, usual.seconds),
        usual.seconds,
        usual.seconds,
        sampled=(most.rank, *_usual_rank(window, range(most.rank, most.rank + 1))),
        detail="" if is_common else "workers",
        must_last=_LASTS_IF_COMMON,
        is_host_time=window[-1].is_host_time,
    )


def beside_usual_workers(one: Suspicion, busy: float, usual_busy: float) -> Suspicion | None:
    """What is left of a wait for DataLoader workers, given the share of their time that they are busy."""
    if one.kind == "data-bound":
        return one if usual_busy * (1 + _OF_WORK) > max(busy, _ALWAYS_BUSY) else None
    usual = max(one.usual, one.work * usual_busy / busy)
    return dataclasses.replace(one, usual=usual) if one.work >= (1 + _OF_WORK) * usual else None
