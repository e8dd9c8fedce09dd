"""Made-up jobs, as `dlaunch status` would find them."""

import random
from dataclasses import replace

from dlaunch.launcher.control.snapshot import Snapshot
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.steps.figures import AttemptSummary, History, Interval, JobProgress, RankPace, SlowRank

CAUSE = "rank 0 on node0 raised ValueError: bad batch"


def training(world_size, slow_rank, *, host="node", where="decode (data.py:14)", cause=CAUSE, **of_ranks):
    """Ten minutes, on hosts of 8 ranks. After one restart, a rank is slow."""
    noise = random.Random(0)
    slow = SlowRank(slow_rank, f"{host}{slow_rank // 8}", 0.38, where, "data")
    progress = JobProgress("state", 4210, 7.25, 1, 12, 0.93, slow=[slow])

    def waiting(rank, attempt):
        return (0.27 if attempt and rank != slow_rank else 0.01) + 0.03 * noise.random()

    nodes, histories = [], []
    for first in range(0, world_size, 8):
        ranks, name, late = range(first, min(first + 8, world_size)), f"{host}{first // 8}", first % 50
        view = RankView(0, name, 1234567, "waiting", None, "all_reduce", 0.1, 8420, 0.1, 101.0, 3 << 30)
        views = [
            replace(view, rank=rank, pace=RankPace(4210, 0.138, waiting(rank, 1)), **of_ranks)
            for rank in ranks
        ]
        nodes.append(NodeView(name, name, 1, "running", views, progress=progress))
        intervals = []
        for began in (*range(10, 240, 10), *range(260, 600, 10)):
            attempt = int(began > 250)
            shares = {str(rank): waiting(rank, attempt) for rank in ranks}
            steps = (72 if attempt else 100) + noise.randint(-3, 3)
            intervals.append(Interval(attempt, late + began, 10, steps, shares))
        attempts = [
            AttemptSummary(0, late + 2, late + 243, 0, 2300, "exception", cause),
            AttemptSummary(1, late + 250, None, 2288, 4210, age=350),
        ]
        histories.append(History(intervals, attempts))
    job = Snapshot("3fa2c1", "running", "tcp://node0:29400", "train.py", is_live=True, elapsed=600.0)
    notes = [(357.0, f"attempt 1 failed: {cause}\n  at train.py:30 in main")]
    return replace(job, nodes=nodes, histories=histories, notes=notes, output={0: ["step 4200", cause]})
