"""Sets the nodes' summaries of one block of steps side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from dlaunch.launcher.slow.blocks import lower_median, usual_of
from dlaunch.launcher.steps.work import NodeWork, RankWork

Cause = Literal["function", "data", "gc", "cpu", "gpu"]


def time_of(one: RankWork, cause: Cause) -> float:
    return {"function": one.code, "data": one.loading, "gc": one.collecting, "cpu": one.throttled}[cause]


class Block:
    """The same steps on all nodes."""

    def __init__(self, nodes: Sequence[NodeWork], seconds: float) -> None:
        self.seconds = seconds
        self.usual = usual_of([node.usual for node in nodes])
        self._means = [(node.ranks, node.mean) for node in nodes]
        self.is_host_time = any(node.is_host_time for node in nodes)
        # A host is slow if even its fastest rank is. Then none of its ranks stands out from the others there.
        self.suspects: dict[tuple[str, range], tuple[RankWork, RankWork]] = {}
        for node in nodes:
            if len(nodes) > 1 and node.ranks > 1:
                ranks = range(node.first_rank, node.first_rank + node.ranks)
                self.suspects[node.host, ranks] = node.usual, node.fastest
            for one in node.slowest:
                self.suspects[node.host, range(one.rank, one.rank + 1)] = one, one
        told = [one for node in nodes for one in (node.usual, *node.slowest)]
        self.most_loading = max(told, key=lambda one: one.loading)
        self.told = [one.rank for one in told]
        clocks = [node.usual_gpu.share for node in nodes if node.usual_gpu]
        self.usual_clock = lower_median(clocks, lambda share: -share) if clocks else 0.0
        self.gpus = {(node.host, gpu.rank): gpu for node in nodes if (gpu := node.throttled_gpu)}
        self._compare_steps(nodes)

    def suspect(self, host: str, ranks: range) -> tuple[RankWork, RankWork]:
        """The usual and the fastest of them. A rank of which its node has not told was not slow."""
        return self.suspects.get((host, ranks), (self.usual, self.usual))

    def extras(self, host: str, ranks: range, cause: Cause) -> tuple[float, float]:
        """How much more time than a usual rank's goes to that cause: of those ranks, and of the others."""
        usual = time_of(self.usual, cause)
        own = time_of(self.suspect(host, ranks)[0], cause) - usual
        of_all = sum(count * (time_of(mean, cause) - usual) for count, mean in self._means)
        return own, (of_all - len(ranks) * own) / max(1, sum(count for count, _ in self._means) - len(ranks))

    def _compare_steps(self, nodes: Sequence[NodeWork]) -> None:
        """How far the slowest rank of each step was behind, as seconds per step: by rank, and by cause."""
        self.lags: dict[int, float] = {}
        self.lag_causes: dict[Cause, float] = {}
        by_node = [{spread.step: spread for spread in node.spreads} for node in nodes]
        steps = set(by_node[0]).intersection(*by_node)
        for step in steps:
            spreads = [spreads[step] for spreads in by_node]
            slowest = max(spreads, key=lambda spread: spread.work)
            lag = slowest.work - lower_median((spread.usual for spread in spreads), float)
            cause: Cause = "function"
            if max(slowest.collecting, slowest.loading - self.usual.loading) > lag / 2:
                cause = "gc" if slowest.collecting > lag / 2 else "data"
            self.lags[slowest.rank] = self.lags.get(slowest.rank, 0.0) + lag / len(steps)
            self.lag_causes[cause] = self.lag_causes.get(cause, 0.0) + lag / len(steps)
