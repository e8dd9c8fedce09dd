"""Reading stacks from a real process's memory, counting them, and writing them out."""

import argparse
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
import types
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from dlaunch.launcher import codec
from dlaunch.launcher.child.probe import memory_access
from dlaunch.launcher.control import flame_graph, speedscope
from dlaunch.launcher.control.profile import Recording
from dlaunch.launcher.failure import stalls
from dlaunch.launcher.failure.views import Frame, Profile, RankView, WorkerStack
from dlaunch.launcher.sampling import cpython, search, tally
from dlaunch.launcher.sampling.offers import Offer
from support.browser import chromium
from support.jobs import eventually
from support.programs import line_of, program

PROGRAM = "sampling/offering.py"
# Other versions' interpreters, to check their layouts: they need no package.
PYTHONS = [sys.executable, *os.environ.get("TEST_OTHER_PYTHONS", "").split()]


@contextlib.contextmanager
def offering(python, behaviour):
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    command = [python, program(PROGRAM), memory_access.__file__, str(theirs.fileno()), behaviour]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ours, theirs, subprocess.Popen(command, pass_fds=[theirs.fileno()], **pipes) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            message, (memory,), _, _ = socket.recv_fds(ours, 100, 1)
            yield Offer(memory, *memory_access.OFFER.unpack(message))
        finally:
            process.kill()


@contextlib.contextmanager
def reading(python, behaviour):
    with offering(python, behaviour) as offer:
        yield cpython.StackReader(offer)


def functions(stack):
    return [function for _, _, function in stack]


def samples(reader, count):
    for _ in range(count):
        time.sleep(0.001)
        yield reader.main_thread()


@pytest.mark.parametrize("python", PYTHONS)
def test_each_thread_is_found_at_its_file_line_and_function(python):
    places = [
        ("yield sys.stdin", "rows"),
        ("return list(rows", "größe_数据"),
        ("größe_数据() if", "__init__"),
        ("        Caller(turn", "known_places"),
        ("globals()[sys", "<module>"),
    ]
    expected = tuple((str(program(PROGRAM)), line_of(PROGRAM, text), name) for text, name in places)
    with offering(python, "known_places") as offer:
        reader = cpython.StackReader(offer)
        eventually(lambda: reader.main_thread() == expected, 10, reader.main_thread)
        eventually(
            lambda: [functions(stack)[:2] for stack in reader.other_threads()] == [["in_thread", "run"]]
        )
        found = search.find(offer.pid)
        assert (found.thread_state, found.code_type) == (offer.thread_state, offer.code_type)
        assert cpython.StackReader(found).main_thread() == expected
    assert not cpython.is_there(offer) and reader.main_thread() == () and list(reader.other_threads()) == []


def test_the_search_passes_over_other_programs():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        eventually(lambda: search.find(process.pid) is None)


def test_samples_do_not_gather_where_the_gil_is_released():
    with reading(sys.executable, "mostly_computing") as reader:
        assert sum("compute" in functions(stack) for stack in samples(reader, 200)) > 160


def test_a_call_that_holds_the_gil_is_seen():
    with reading(sys.executable, "holding_gil") as reader:
        eventually(lambda: reader.main_thread()[0][1:] == (line_of(PROGRAM, "1 << 60"), "holding_gil"))


@pytest.mark.parametrize("python", PYTHONS)
def test_a_stack_that_changes_while_it_is_read_holds_no_garbage(python):
    with reading(python, "changing") as reader:
        stacks = [stack for main in samples(reader, 300) for stack in (main, *reader.other_threads())]
    assert sum("changing" in functions(stack) for stack in stacks) > 200
    assert all(file == "<string>" or os.path.isfile(file) for stack in stacks for file, _, _ in stack)


def test_line_tables_are_read_as_python_reads_them():
    runs = cpython._runs if sys.version_info >= (3, 11) else cpython._runs_310
    codes = [compile(Path(argparse.__file__).read_text(), "argparse.py", "exec")]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        ours = list(runs(code.co_linetable, code.co_firstlineno))
        for start, _, line in code.co_lines():
            assert line in (None, next(found for end, found in ours if start < end))
    assert len(codes) > 100


def test_a_profile_is_bounded_and_loses_no_sample():
    counts, chance = tally.Tally(3), random.Random(1)
    for _ in range(150):
        depth = chance.randrange(1, 300)
        counts.add(0, tuple(("a.py", chance.randrange(3), "f" * 1000) for _ in range(depth)))
    counts.add(0, (("a.py", 9, "usual"),), 850)
    (profile,) = counts.profiles(50)
    assert len(profile.stacks) <= 50 and sum(count for _, count in profile.stacks) == 1000
    assert profile.folded()[0] == ([Frame("a.py", 9, "usual")], 850)
    assert len(data := codec.dumps(profile)) < 50_000 and codec.loads(Profile, data) == profile


def test_equal_workers_are_shown_once_and_the_scripts_own_code_first():
    idle, decode = [Frame("queue.py", 1, "get", is_library=True)], [Frame("data.py", 14, "decode")]
    both = [WorkerStack(["worker 0", "worker 1"], idle)]
    odd = [WorkerStack(["worker 0"], idle), WorkerStack(["worker 1"], decode)]
    ranks = [RankView(rank, "a", 1, "running", workers=odd if rank == 1 else both) for rank in range(3)]
    expected = [
        "ranks 0-2 on a: running",
        "worker 1 of rank 1:",
        '  File "data.py", line 14, in decode',
        "workers 0-1 of ranks 0, 2; worker 0 of rank 1:",
        '  File "queue.py", line 1, in get',
    ]
    assert stalls.grouped_stacks(ranks) == stalls.explain(ranks).detail.splitlines() == expected


ODD = "]]></text><script>alert(1)</script>&\"'"


@pytest.fixture
def recording():
    frames = [Frame("t.py", 1, "<module>"), Frame(f"{ODD}\x00\udc80\uffff.py", 2, ODD, ODD)]
    made = Recording("j", 2.0)
    for process in ("worker 10", "worker 2", "main", "main"):
        made.add(Profile(0, process, 1.0, 100, frames, [([0, 1], 75), ([0], 25)]))
    return made


def test_a_flame_graph_has_true_widths_and_names_stay_text(recording):
    svg = ElementTree.fromstring(flame_graph.render(recording))
    boxes = [
        (box.findtext("{*}text"), box.get("width")) for box in svg.iter() if "box" in box.get("class", "")
    ]
    assert boxes[2:5] == [
        ("main", "50.0000%"),
        ("<module> (t.py:1)", "50.0000%"),
        (f"{ODD} (script>&\"'\\x00\\udc80\ufffd.py:2)", "37.5000%"),
    ]
    assert [label for label, _ in boxes if label.startswith("worker")] == ["worker 2", "worker 10"]
    assert Counter(element.tag.partition("}")[2] for element in svg.iter())["script"] == 1


def test_a_click_zooms_and_another_zooms_out(recording, tmp_path):
    (tmp_path / "a.svg").write_text(flame_graph.render(recording), encoding="utf-8")
    with chromium(tmp_path / "browser") as browser:
        browser.open(tmp_path / "a.svg")

        def widths():
            return [round(box["width"]) for box in browser.boxes(".box rect")]

        before, boxes = widths(), browser.driver.find_elements("css selector", ".box rect")
        boxes[4].click()
        assert widths() == [before[0]] * 5 + [0] * 6 != before
        boxes[0].click()
        assert widths() == before and browser.complaints() == []


def test_a_speedscope_file_has_a_profile_for_each_process(recording):
    document = json.loads(speedscope.render(recording))
    assert [frame["name"] for frame in document["shared"]["frames"]] == ["<module>", ODD]
    assert len(document["profiles"]) == 3
    assert document["profiles"][0] == {
        "type": "sampled",
        "name": "rank 0, main",
        "unit": "microseconds",
        "startValue": 0,
        "endValue": 2_000_000,
        "samples": [[0, 1], [0]],
        "weights": [1_500_000, 500_000],
    }
