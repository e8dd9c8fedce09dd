"""What `dlaunch status` prints of steps, as text and as JSON."""

import io
import json
from dataclasses import replace

import pytest
from rich.console import Console

from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import ExpectedNode
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.steps.figures import RankPace
from support.snapshots import training

GPUS = {"gpu_percent": 97.0, "gpu_memory": 65_432_000_000}
PLAIN = snapshot.Snapshot("j", "ended", nodes=[NodeView("n", "h", 0, "", [RankView(0, "h", 7, "exited", 0)])])


def shown(job, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(display.status(job, [], width))
    return console.file.getvalue().splitlines()


def table(lines):
    return [line.split() for line in lines if line.startswith(("RANK", "   ", "  1"))]


def test_the_step_the_rate_and_slow_ranks_come_before_the_table():
    assert shown(training(2, 1))[1:3] == [
        "step 4,210, 7.25 steps/s, 138 ms each, 12 redone, goodput 93%",
        "slow: rank 1 on node0, 38% more work: decode (data.py:14)",
    ]


@pytest.mark.parametrize("host", ["n", "gpu-a100-rack17-node"])
def test_a_gpu_job_fits_80_columns_with_a_line_for_each_rank(host):
    heads, *rows = table(shown(training(16, 11, host=host, **GPUS)))
    assert {"RANK", "HOST", "STATE", "WAIT", "MEMORY", "GPU", "MEM"} <= set(heads)
    assert [row[0] for row in rows] == [str(rank) for rank in range(16)]
    assert all(row[1].startswith(host) and row[-3:] == ["97%", "60.9", "GiB"] for row in rows)


def test_a_long_state_is_cut_and_takes_no_column_away():
    ddp = training(2, 1, collective="the gradient all-reduce of backward", **GPUS)
    heads, *rows = table(shown(ddp))
    assert heads == table(shown(training(2, 1, **GPUS)))[0] and {"STEP", "WAIT", "MEMORY"} <= set(heads)
    assert [row[-3:] for row in rows] == [["97%", "60.9", "GiB"]] * 2 and "..." in "".join(rows[0])
    assert "all-reduce of backward" in "".join(shown(ddp, 10_000))


def test_a_wide_terminal_keeps_every_column_that_says_something():
    assert table(shown(training(2, 1), 200))[0] == [
        *("RANK", "HOST", "PID", "STATE", "STEP", "WAIT", "CPU", "MEMORY", "PROGRESS")
    ]
    assert table(shown(PLAIN)) == [["RANK", "HOST", "PID", "LAST", "STATE"], ["0", "h", "7", "exited", "0"]]


def test_waiting_that_cannot_be_told_is_not_shown_as_none():
    node = training(2, 1).nodes[0]
    node = replace(node, ranks=[replace(rank, pace=RankPace(5, 0.1)) for rank in node.ranks])
    node = replace(node, progress=replace(node.progress, is_host_time=True, steps_redone=None, goodput=None))
    lines = shown(replace(PLAIN, nodes=[node], silent=[ExpectedNode("far", range(2, 3))]))
    assert "WAIT" not in table(lines)[0] and table(lines)[-1] == ["2", "far", "no", "answer"]
    assert lines[1] == "step 4,210, 7.25 steps/s, 138 ms each" and "host's time" in lines[3]


def test_a_job_that_has_stopped_stepping_says_for_how_long():
    job = training(2, 1, since_step=35.0, is_step_due=True)
    node = replace(job.nodes[0], progress=replace(job.progress, rate=0.0))
    assert shown(replace(job, nodes=[node]))[1] == "step 4,210, none for 35s, 12 redone, goodput 93%"


def test_a_functions_name_stays_text():
    assert shown(training(2, 1, where="[red]f\x1b[2J\nx"))[2].endswith("[red]f?x")


def test_the_json_gains_steps_within_version_1():
    document = json.loads(json.dumps(snapshot.as_json(training(2, 1, **GPUS), [PLAIN])))
    job, (plain,) = document["job"], document["others"]
    assert document["version"] == 1 and job.keys() == plain.keys()
    assert [job[name] for name in ("steps", "rate", "steps_redone", "goodput")] == [4210, 7.25, 12, 0.93]
    assert job["slow"] == [
        {"rank": 1, "host": "node0", "excess": 0.38, "where": "decode (data.py:14)", "cause": "data"}
    ]
    assert job["ranks"][0].items() >= {"step": 4210, "step_seconds": 0.138, **GPUS}.items()
    assert (plain["steps"], plain["slow"], plain["ranks"][0]["waiting"]) == (None, [], None)
