"""Sums up a block of steps on one node, in a fixed size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.steps.work import GpuClock, NodeWork, RankWork, StepSpread, StepWork

T = TypeVar("T")

_FEWEST_STEPS = 4
_SLOWEST_TOLD, _SPREADS_TOLD = 3, 16
# A step is occasional if it is among this share of the longest, longer than the median by this factor, and
# this many times as far from the median as the shortest tenth is.
_OCCASIONAL_SHARE, _OCCASIONAL_FACTOR, _OCCASIONAL_SPREADS = 1 / 3, 1.3, 2.0
_STARVED_ALONE = 4.0  # times as much as any other rank


@dataclass(frozen=True)
class RankBlock:
    steps: Sequence[StepWork]
    sample_period: float = 0.0  # if its waiting is sampled
    throttled: float = 0.0  # the share of the time for which a quota stopped its control group
    group: str = ""  # that control group
    gpu: GpuClock | None = None

    def of_all_steps(self, total: Callable[[StepWork], float]) -> float:
        """The mean, with those that were not timed."""
        return sum(map(total, self.steps)) / sum(step.stretch for step in self.steps)


def lower_median(items: Iterable[T], key: Callable[[T], float]) -> T:
    """Of two, the faster is the usual one."""
    ordered = sorted(items, key=key)
    return ordered[(len(ordered) - 1) // 2]


def usual_of(works: Sequence[RankWork]) -> RankWork:
    """By its work. A starved rank has no more work than others, so the rest is chosen by itself."""
    return dataclasses.replace(
        lower_median(works, lambda one: one.work),
        starved=lower_median((one.starved for one in works), float),
        waiting=lower_median((one.waiting for one in works), lambda waiting: -waiting),
    )


def mean_of(works: Sequence[RankWork]) -> RankWork:
    ranks, *times, code_errors, loading_errors = zip(*(vars(one).values() for one in works), strict=True)
    sums = (*map(sum, times), math.hypot(*code_errors), math.hypot(*loading_errors))
    return RankWork(ranks[-1], *(total / len(works) for total in sums))


def summarise(
    host: str,
    blocks: Mapping[int, RankBlock],
    *,
    named: Collection[int] = (),
    is_crowded: bool = False,
    is_host_time: bool = False,
) -> NodeWork | None:
    """`named` ranks make room for others. It `is_crowded` if the ranks outnumber the cores."""
    blocks = {rank: block for rank, block in blocks.items() if len(block.steps) >= _FEWEST_STEPS}
    if not blocks:
        return None
    delays = {rank: block.of_all_steps(lambda step: step.all_delayed) for rank, block in blocks.items()}
    group_delays = {
        group: lower_median((delays[rank] for rank in blocks if blocks[rank].group == group), float)
        for group in {block.group for block in blocks.values()}
    }
    works = [_rank_work(rank, block, group_delays[block.group]) for rank, block in blocks.items()]
    if is_crowded and len(works) > 1:
        works = _without_crowding(works)
    others = sorted((one for one in works if one.rank not in named), key=lambda one: -one.work)
    most_starved = sorted(others[_SLOWEST_TOLD:], key=lambda one: -one.starved)[:1]
    gpus = [block.gpu for block in blocks.values() if block.gpu]
    throttled = [gpu for gpu in gpus if gpu.throttles and gpu.rank not in named]
    return NodeWork(
        host,
        min(blocks),
        len(blocks),
        usual=usual_of(works),
        mean=mean_of(works),
        fastest=dataclasses.replace(
            min(works, key=lambda one: one.work), starved=min(one.starved for one in works)
        ),
        slowest=others[:_SLOWEST_TOLD] + most_starved,
        spreads=_spreads(blocks),
        usual_gpu=lower_median(gpus, lambda gpu: -gpu.share) if gpus else None,
        throttled_gpu=min(throttled, key=lambda gpu: gpu.share, default=None),
        is_host_time=is_host_time,
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _error(values: Sequence[float]) -> float:
    """Of their mean."""
    return math.dist(values, [_mean(values)] * len(values)) / math.sqrt(len(values) * (len(values) - 1))


def _rank_work(rank: int, block: RankBlock, group_delay: float) -> RankWork:
    regular = _regular(block)
    codes, loadings = [step.code for step in regular], [step.loading for step in regular]
    seconds = _mean([step.seconds for step in regular])
    all_seconds = block.of_all_steps(lambda step: step.all_seconds)
    # The kernel adds up the stops of all cores, and so may count more than any thread has lost.
    throttled = min(block.throttled * all_seconds, group_delay)
    cut = len(block.steps) - len(regular)  # which makes the rest look surer than they are
    return RankWork(
        rank,
        seconds,
        waiting=_mean([step.waiting for step in regular]) + max(0.0, all_seconds - seconds),
        code=_mean(codes),
        loading=_mean(loadings),
        collecting=block.of_all_steps(lambda step: step.all_collecting),
        throttled=throttled,
        starved=max(0.0, _mean([step.starved for step in regular]) - throttled),
        code_error=_error(codes + [max(codes)] * cut) * len(block.steps) / len(regular),
        loading_error=_error(loadings),
    )


def _regular(block: RankBlock) -> Sequence[StepWork]:
    """Without the steps in which it logs, saves, evaluates or compiles.

    Loaders and the collector are slow in bursts by nature, so their time does not single a step out.
    """
    lengths = [
        step.code + step.waiting
        if block.sample_period
        else step.code  # one step has too few samples to go by
        for step in block.steps
    ]
    ordered = sorted(lengths)
    highest_regular = ordered[-1 - int(_OCCASIONAL_SHARE * len(ordered))]
    median = ordered[len(ordered) // 2]
    limit = max(
        highest_regular,
        _OCCASIONAL_FACTOR * median,
        median + _OCCASIONAL_SPREADS * (median - ordered[len(ordered) // 10]),
    )
    return [step for step, length in zip(block.steps, lengths, strict=True) if length <= limit]


def _without_crowding(works: Sequence[RankWork]) -> list[RankWork]:
    """Chance decides which ranks share a core, but it never starves just one of them."""
    *_, second, most = sorted(one.starved for one in works)
    usual = usual_of(works).starved
    return [
        one if one.starved == most >= _STARVED_ALONE * second else dataclasses.replace(one, starved=usual)
        for one in works
    ]


def _spreads(blocks: Mapping[int, RankBlock]) -> list[StepSpread]:
    period = max(block.sample_period for block in blocks.values())
    by_step: dict[int, list[tuple[float, int, StepWork]]] = {}
    for rank, block in blocks.items():
        for step in block.steps[-2 * _SPREADS_TOLD :]:
            work = step.work if step.seconds > 20 * period else step.loading + step.collecting
            by_step.setdefault(step.step, []).append((work, rank, step))
    spreads = []
    for number in sorted(at for at, steps in by_step.items() if len(steps) == len(blocks))[-_SPREADS_TOLD:]:
        steps = sorted(by_step[number])
        (work, rank, slowest), usual = steps[-1], steps[(len(steps) - 1) // 2][0]
        times = (round(time, 6) for time in (work, slowest.loading, slowest.collecting, usual))
        spreads.append(StepSpread(number, rank, *times))
    return spreads
