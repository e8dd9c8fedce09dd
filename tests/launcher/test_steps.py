"""The rhythm of collectives, and a node's count of steps over attempts and over a long life."""

import ctypes
import dataclasses
import mmap
import os
import random
import tracemalloc

import pytest

from dlaunch.launcher import codec, events
from dlaunch.launcher.agent.ranks.step_monitor import StepMonitor
from dlaunch.launcher.child import channel
from dlaunch.launcher.child.steps import step_counter, step_page
from dlaunch.launcher.child.steps.rhythm import Rhythm
from dlaunch.launcher.failure import frames, stalls
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.record.entry import Entry, Process
from dlaunch.launcher.record.recorder import LEAST_NODE_BYTES, NODE_BYTES
from dlaunch.launcher.steps import ledger

WORK, NONE = 0.01, 0.00001


def calls(place, shapes, between=NONE):
    return [(place, shape, between if at else WORK) for at, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (calls("a", [1]) * 50, 50),
        (calls("a", [None] * 7) * 50, 50),
        (calls("a", [4, 1] * 12) * 50, 50),
        (calls("a", [4, 1, 9], between=WORK) * 50, 50),
        (calls("a", [4] * 9 + [1], between=WORK) * 50, 50),
        ((calls("a", [1]) + calls("b", [2])) * 50, 50),
        ((calls("a", [1]) * 10 + calls("log", [1])) * 20, 200),
        ((calls("a", [1]) * 30 + calls("evaluate", [1]) * 10) * 3, 90),
        (calls("start", [None] * 500) + calls("a", [1]) * 50, 50),
        (calls("a", [1]) * 5, 0),
        (calls("a", [None] * 3000), 0),
        (calls("a", range(100), between=WORK), 0),
        ([call for size in random.Random(0).choices([1, 2, 3], k=99) for call in calls("a", [1] * size)], 0),
    ],
)
def test_a_rhythm_gives_the_true_count_or_none(script, steps):
    rhythm = Rhythm()
    for call in script:
        rhythm.call(*call, now=0)
    assert rhythm.steps == steps


@pytest.mark.parametrize(
    ("script", "is_bare"),
    [
        (calls("a", [1] * 420), True),
        (calls("a", [1] * 400) * 3, False),
        (calls("a", [1, 2] * 300), False),
        (calls("broadcast", [None] * 600), False),
    ],
)
def test_only_one_reduction_that_is_repeated_without_work_is_a_bare_loop(script, is_bare):
    rhythm = Rhythm()
    for call in script:
        rhythm.call(*call, now=0)
    assert rhythm.is_bare_loop == is_bare


class Node:
    """A real monitor, and the counters of its ranks, on a clock that the test turns."""

    def __init__(self, monkeypatch):
        self.now = 1.0
        monkeypatch.setattr(step_counter, "monotonic", lambda: self.now)
        self.monitor = StepMonitor(lambda: self.now)

    def begin(self, attempt, source, resumed=step_page.UNKNOWN, ranks=1):
        self.monitor.on_event(events.Joined(attempt, []))
        self.counters = []
        for rank in range(ranks):
            fd, counter = self.monitor.attach(rank)[channel.STEPS_FD], step_counter.StepCounter()
            counter.page = step_page.Page.from_buffer(mmap.mmap(fd, ctypes.sizeof(step_page.Page)))
            os.close(fd)
            counter._is_connected = True
            counter.begin(source, resumed)
            self.counters.append(counter)

    def step(self, count, each=1.0, at_once=1):
        for _ in range(count // at_once):
            self.now += each * at_once
            for counter in self.counters:
                counter.finished(counter.source, at_once)

    def end(self, attempts, cause=None):
        return self.monitor.conclude(Outcome(cause, attempts)).progress


@pytest.fixture
def node(monkeypatch):
    return Node(monkeypatch)


def test_goodput_is_the_share_of_the_time_in_steps_that_were_kept(node):
    node.now += 500  # the first start is not held against it
    node.begin(0, "state", 0)
    node.step(25)
    node.now += 20
    node.begin(1, "optimizer")  # a warm-up before the State's loop
    node.step(2, each=0)
    node.monitor.news()
    node.counters[0].begin("state", 20)
    node.step(55)
    node.now += 500  # nor is what follows the last step
    line = "75 steps, 1 steps/s, 1 restart, 5 steps redone, goodput 75%"
    assert ledger.describe(node.end(2)) == line
    assert [(each.first_step, each.last_step) for each in node.monitor.history().attempts] == [
        (0, 25),
        (20, 75),
    ]


def test_a_hang_that_ends_the_job_is_lost_time(node):
    node.begin(0, "state", 100)
    node.step(10)
    node.now += 30
    progress = node.end(1, Failure("stall", "", 124))
    assert (progress.steps, progress.goodput) == (110, 0.25)


def test_what_a_restart_lost_is_not_guessed(node):
    for attempt in range(2):
        node.begin(attempt, "optimizer")
        node.step(10)
    progress = node.end(2)
    assert (progress.steps, progress.steps_redone, progress.goodput) == (20, None, None)
    assert "unknown" in ledger.describe(progress)


def test_a_count_that_is_taken_back_is_not_reported(node):
    node.begin(0, "collectives")
    node.step(10)
    assert node.monitor.progress().steps == 10
    node.counters[0].begin("collectives")
    assert not node.monitor.with_steps(RankView(0, "", 1, "running"), 0).is_step_due
    assert node.end(1) is None


def test_the_totals_outlive_the_node_that_counted(node, monkeypatch):
    node.begin(0, "state", 0)
    node.step(25)
    news = codec.loads(ledger.StepNews, codec.dumps(node.monitor.news()))
    spare = Node(monkeypatch)
    spare.now = 7777.0
    spare.monitor.hear(news)
    spare.now += 20
    spare.begin(1, "state", 20)
    spare.step(55)
    progress = spare.end(2)
    assert (progress.steps, progress.steps_redone, progress.goodput) == (75, 5, 0.75)


def test_what_a_node_sends_does_not_grow_with_its_ranks(monkeypatch):
    sent = set()
    for ranks in (1, 64):
        node = Node(monkeypatch)
        node.begin(0, "optimizer", ranks=ranks)
        node.step(100)
        sent.add(codec.dumps(node.monitor.news()))
    assert len(sent) == 1


def test_memory_and_the_record_stay_bounded_over_a_million_steps(node):
    def run_attempts(numbers):
        for attempt in numbers:
            node.begin(attempt, "state", attempt * 10_000, ranks=4)
            for _ in range(20):
                node.step(500, each=0.01, at_once=250)
                for rank in range(4):
                    node.monitor.set_shares(rank, 0.123456)
                node.monitor.hear(node.monitor.news())
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        half, whole = run_attempts(range(50)), run_attempts(range(50, 100))
    finally:
        tracemalloc.stop()
    assert whole - half < 100_000
    view = NodeView("id", "host", 99, "running", progress=node.end(100), history=node.monitor.history())
    entry = Entry("job", "train.py", Process(1, "", "", ""), view, 10.0, verdict="the verdict")
    assert view.progress.steps == 1_000_000
    assert Entry.decode(entry.encode(NODE_BYTES)) == entry
    small = entry.encode(LEAST_NODE_BYTES)
    assert len(small) <= LEAST_NODE_BYTES
    kept = Entry.decode(small)
    assert kept.view.history.intervals
    assert dataclasses.replace(kept, view=view) == entry


def test_a_stack_is_told_though_its_source_is_on_a_dead_mount(tmp_path):
    os.mkfifo(source := tmp_path / "data.py")
    (frame,) = frames.build([(str(source), 3, "load")])
    assert (frame.function, frame.line, frame.text) == ("load", 3, "")
    while not frames.build([(__file__, 1, "")])[0].text:  # until the mount is back
        os.close(os.open(source, os.O_RDWR))


def test_ranks_that_spin_in_one_collective_are_one_group():
    stacks = [frames.build([(ledger.__file__, line, "spin"), ("job.py", 5, "train")]) for line in (1, 2)]
    ranks = [RankView(n, "", 1, "waiting", collective="barrier", stack=stacks[n]) for n in range(2)]
    assert stalls.groups(ranks) == [ranks]
