"""What `--metrics` makes of events, and the example alert rules."""

import re
import subprocess
from dataclasses import replace

import click
import pytest

from dlaunch.launcher import events
from dlaunch.launcher.cli import options
from dlaunch.launcher.commits.service import StableCommits
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.views import NodeView
from dlaunch.launcher.metrics.collector import NodeMetrics, NodeReading
from dlaunch.launcher.metrics.server import MetricsServer
from dlaunch.launcher.rendezvous.member_driver import StoreTraffic
from dlaunch.launcher.steps.figures import AttemptSummary, History, JobProgress
from dlaunch.store.tcp.server import ServerUsage
from support import needs, scrapes
from support.jobs import ROOT
from support.snapshots import training

RULES = ROOT / "scripts/examples/alerts.yml"
IDLE = NodeView("n", "h", 0, "running")


def figures(metrics, view=IDLE):
    return scrapes.parse(scrapes.exposition(metrics.collect(NodeReading(0, view))))


def everything(program="train.py", host="node", role=""):
    metrics, job = NodeMetrics("j", program), training(2, 1, host=host)
    metrics(events.AttemptStarted("j", 1, 2, 1, "cpu", "1", []))
    ranks = [replace(rank, role=role) for rank in job.nodes[0].ranks]
    view = replace(job.nodes[0], history=job.histories[0], ranks=ranks)
    store = StoreTraffic(3, 0.1, 8), ServerUsage(1, 2, 3, 4)
    return scrapes.exposition(metrics.collect(NodeReading(9, view, StableCommits(1, 1, 1, 1), *store)))


def test_odd_names_are_bounded_and_escaped_as_promtool_wants():
    text = everything('a"} 1\nb\\\udcff' + "x" * 9999, host="\x1b[2J")
    scrapes.check(text)
    assert max(map(len, text.splitlines())) < 250
    found = scrapes.parse(text)
    assert found["steps_total"] == 2300 + 4210 - 2288 and found["step"] == 4210
    assert found["rank_excess_ratio data 1"] == 0.38 and found["rank_waiting_ratio 0"] > 0.25


def test_the_docs_and_the_rules_name_only_metrics_that_exist():
    names = {key.split()[0] for key in scrapes.parse(everything(role="trainer"))}
    table = re.findall(r"^(`[a-z].*?) \|", (ROOT / "docs/reference/metrics.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)", "".join(table))) == names
    assert set(re.findall(r"dlaunch_(\w+)", RULES.read_text())) <= names


def test_steps_never_go_down_when_the_job_goes_back_or_forgets():
    metrics = NodeMetrics("j", "p")

    def after(redone, *attempts):
        history = History([], [AttemptSummary(number, 0, None, *steps) for number, *steps in attempts])
        view = replace(IDLE, progress=JobProgress("state", steps_redone=redone), history=history)
        found = figures(metrics, view)
        return found["steps_total"], found["steps_redone_total"]

    assert after(0, (0, 1000, 1050)) == (50, 0)  # resumed from disk
    assert after(10, (0, 1000, 1050), (1, 1040, 1045)) == (55, 10)
    assert after(None, (1, 1040, 1042), (2, 0, 7)) == (62, 10)
    assert after(None, (2, 0, 8)) == (63, 10)


def test_each_restart_counts_once_under_its_cause():
    metrics = NodeMetrics("j", "p")
    failed = events.AttemptFailed(Outcome(Failure("oom", "any text", 1), 1))
    for event in (events.Joined(0, []), failed, events.Joined(1, []), events.Joined(2, [])):
        metrics(event)
    restarts = {key: value for key, value in figures(metrics).items() if key.startswith("restarts")}
    assert restarts.pop("restarts_total oom") == restarts.pop("restarts_total planned") == 1
    assert set(restarts.values()) == {0}


def parsed(text):
    command = click.Command("run", params=options.run_options())
    return command.make_context("run", ["--metrics", text]).params["metrics"]


def test_an_address_is_loopback_unless_it_says_otherwise():
    assert [parsed(text) for text in (" 9400 ", "node0:0", "[::1]:9400", ":9400")] == [
        *(("127.0.0.1", 9400), ("node0", 0), ("::1", 9400), ("::", 9400))
    ]


@pytest.mark.parametrize("text", ["", "train.py", "65536", "-1", "::1", "::1:9400", "h:", "http://h:1", "٩"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(click.BadParameter, match="expected a port"):
        parsed(text)


def test_a_further_node_past_the_last_port_is_refused():
    with pytest.raises(RequestError, match="ports end at 65535"):
        MetricsServer("127.0.0.1", 65536, list)


@pytest.mark.parametrize("words", [("check", "rules", RULES), ("test", "rules", "alerts-test.yml")])
def test_the_example_rules_pass_promtool(words):
    command = [needs.program("promtool"), *words]
    done = subprocess.run(command, cwd=RULES.parent, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0 and "SUCCESS" in done.stdout, done.stdout + done.stderr
