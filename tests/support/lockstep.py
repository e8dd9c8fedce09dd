"""A job in lockstep without processes: seeded step times go through the nodes' summaries to the judge."""

import random
from collections import Counter

from dlaunch.launcher.failure.views import Frame, Profile
from dlaunch.launcher.slow import blocks
from dlaunch.launcher.slow.judge import SlowJudge
from dlaunch.launcher.steps.work import StepWork

ROUNDS, TIMED_RATE = 100, 8  # of sampling, and timed steps, in a second
GOLDEN = 0.6180339887498949
MAIN = Frame("/job/train.py", 30, "<module>")
FETCH = Frame("/lib/site-packages/torch/utils/data/_utils/fetch.py", 50, "fetch", is_library=True)
PLACES = {
    "code": [MAIN, Frame("/job/train.py", 10, "forward")],
    "augment": [MAIN, Frame("/job/train.py", 20, "augment")],
    "waiting": [Frame("/job/train.py", 31, "<module>")],
    "worker": [FETCH, Frame("/job/data.py", 8, "__getitem__"), Frame("/job/data.py", 14, "decode")],
    "idle": [Frame("/lib/python3.11/queue.py", 180, "get", is_library=True)],
}
OWN = ("code", "augment", "loading", "collecting", "starved", "throttled")


class Lockstep:
    """`extra(rank, step, random)` gives parts of `OWN`, and a "worker"'s time, in units of a usual step."""

    def __init__(self, extra, *, hosts=1, ranks=8, step=0.01, noise=0.05, seed=0, gpu=None, **node):
        self.extra, self.step, self.noise, self.gpu, self.node = extra, step, noise, gpu or {}, node
        self.ranks, self.random = range(ranks), random.Random(seed)
        self.hosts = {f"node{at}": self.ranks[at * ranks // hosts :][: ranks // hosts] for at in range(hosts)}
        self.judge, self.steps, self.seconds, self.sampled = SlowJudge(), 0, 0.0, 0.0
        self.nodes = []  # the last summaries
        self._stretches = {rank: [0] * 4 for rank in self.ranks}

    def run(self, seconds, *, until_found=False):
        findings, end = [], self.seconds + seconds
        while self.seconds < end and not (until_found and findings):
            findings += self._block()
        return findings

    def _block(self):
        rows, totals = {rank: [] for rank in self.ranks}, {rank: Counter() for rank in self.ranks}
        began = self.seconds
        while True:
            for rank, (row, parts) in self._step().items():
                totals[rank].update(parts)
                stretch = self._stretches[rank] = [
                    a + b for a, b in zip(self._stretches[rank], (1, *row[-3:]), strict=True)
                ]
                if self.steps * GOLDEN % 1 < TIMED_RATE * self.seconds / self.steps:
                    rows[rank].append(StepWork(row.step, stretch[0], *row[2:-3], *stretch[1:]))
                    self._stretches[rank] = [0] * 4
            if len(rows[0]) >= 8 and self.seconds - began >= 1:
                break
        seconds = self.seconds - began
        if wanted := self.judge.to_sample():
            self.sampled += seconds
            profiles = [one for rank in wanted for one in self._profiles(rank, totals[rank], seconds)]
            self.judge.add_profiles(profiles, seconds)
        by_rank = {
            rank: blocks.RankBlock(rows[rank], 0.0, share, str(share > 0), self.gpu.get(rank))
            for rank in self.ranks
            for share in [totals[rank]["throttled"] / seconds]
        }
        self.nodes = [
            blocks.summarise(host, {rank: by_rank[rank] for rank in own}, named=self.judge.named, **self.node)
            for host, own in self.hosts.items()
        ]
        return self.judge.observe(self.nodes, seconds)

    def _step(self):
        self.steps += 1
        parts = {}
        for rank in self.ranks:
            shares = {"code": self.random.gauss(1, self.noise), **self.extra(rank, self.steps, self.random)}
            parts[rank] = Counter({name: share * self.step for name, share in shares.items()})
        busy = {rank: sum(own[name] for name in OWN) for rank, own in parts.items()}
        seconds = max(busy.values()) + 0.02 * self.step
        self.seconds += seconds
        rows = {}
        for rank, own in parts.items():
            own["waiting"], own["idle"] = seconds - busy[rank], max(0.0, seconds - own["worker"])
            delay = own["starved"] + own["throttled"]
            work = own["code"] + own["augment"], own["loading"], own["collecting"]
            rows[rank] = (
                StepWork(self.steps, 1, seconds, own["waiting"], *work, delay, seconds, delay, work[2]),
                own,
            )
        return rows

    def _profiles(self, rank, totals, seconds):
        rounds = int(ROUNDS * seconds)
        for process, names in {
            "main": ("code", "augment", "waiting"),
            "worker 0": ("worker", "idle"),
        }.items():
            counts = Counter(self.random.choices(names, [totals[name] for name in names], k=rounds))
            frames = list({frame: None for name in names for frame in PLACES[name]})
            stacks = [([frames.index(frame) for frame in PLACES[name]], n) for name, n in counts.items()]
            yield Profile(rank, process, seconds, rounds, frames, stacks)
