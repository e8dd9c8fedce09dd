"""An overloaded host is called that, and is not blamed for what the load explains."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from dlaunch.launcher.agent import load
from dlaunch.launcher.health.cluster_check import ClusterCheck, HostAnswer, LinkAnswer
from dlaunch.launcher.health.display import page, summary
from dlaunch.launcher.health.fault_isolation import Trial
from dlaunch.launcher.health.findings import Findings, Link, findings_json, overload_warning
from dlaunch.launcher.health.host import HostReport, Setting, examine
from support.jobs import run, write_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")


@contextlib.contextmanager
def crowded_core(spinners):
    """This process, and all that it starts, share one core with them."""
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {max(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        for _ in range(spinners):  # a session each, or the scheduler may count them as one
            spinner = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield


def statuses(tmp_path, start_up):
    write_script(tmp_path, start_up, "sitecustomize.py")
    setting = Setting(environment={**os.environ, "PYTHONPATH": str(tmp_path)}, time_limit=2)
    return {check.name: check.status for check in examine("here", setting, quick=True).checks}


@on_linux
@pytest.mark.slow
def test_load_excuses_what_waits_for_a_core_and_nothing_else(tmp_path):
    with crowded_core(6):
        starved = statuses(tmp_path, "while True: pass")
        stuck = statuses(tmp_path, "import time; time.sleep(600)")
    assert (starved["load"], starved["examination"]) == ("warn", "skip") and "fail" not in starved.values()
    assert (stuck["load"], stuck["examination"]) == ("warn", "fail")


def test_a_check_that_spins_on_a_quiet_host_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "waiting_share", lambda: 0.1)
    found = statuses(tmp_path, "while True: pass")
    assert found["examination"] == "fail" and "load" not in found


@pytest.mark.slow
def test_preflight_only_warns_when_the_load_holds_up_the_checks(tmp_path):
    source = """
        import sys
        if "health.preflight" in " ".join(sys.orig_argv):
            from dlaunch.launcher.agent import load
            load.waiting_share = lambda: 0.9
        elif "check_worker" in " ".join(sys.orig_argv):
            while True: pass
        """
    write_script(tmp_path, source, "sitecustomize.py")
    job = run("--preflight", "--node-timeout", 5, "true", env={"PYTHONPATH": str(tmp_path)})
    assert "load: the host is overloaded" in job.stderr


class Hosts:
    """Stands for the probers of a cluster in which `busy` answers nothing in time."""

    was_cut_short = False

    def __init__(self, wrong):
        self.names, self.wrong, self.silent = ["a", "b", "c", "d", "busy"], wrong, {}
        self.report = self.examine = self.probe = lambda *_: None

    def allow(self, seconds):
        return seconds

    def step(self, name, parts, work, answer, seconds):
        return {who: self.answer(answer, self.names[who], part, parts) for who, part in parts.items()}

    def answer(self, kind, host, part, parts):
        if kind is HostAnswer:
            return HostAnswer(HostReport([overload_warning(host, 0.9)] if host == "busy" else []), 1, "cpu")
        if kind is LinkAnswer:
            stalled, sound = {"state": "broken", "fault": "stalled"}, {"state": "ok", "latency": 1e-4}
            return LinkAnswer(
                [Link(host, to, **(stalled if "busy" in (host, to) else sound)) for to in part.listeners]
            )
        group = {self.names[who] for who, other in parts.items() if other.job_id == part.job_id}
        if "busy" in group:
            return Trial("error", "late", is_late=True)
        return Trial("wrong" if self.wrong in group else "ok", "")


@pytest.mark.parametrize("wrong", ["", "c"])
def test_an_overloaded_host_is_not_bad_and_hides_no_bad_one(wrong):
    hosts = Hosts(wrong)
    findings = ClusterCheck(hosts, hosts, dict.fromkeys(hosts.names, "address"), "name").findings()
    report = json.loads(findings_json(findings))
    assert (report["bad_nodes"], report["bad_links"], report["slow_nodes"]) == (list(wrong), [], ["busy"])


def test_the_terminal_and_the_page_say_overloaded():
    findings = Findings(["a", "b"], [overload_warning("a", 0.9)], slow_nodes=["a", "b"])
    assert summary.culprits(findings) == [("warn", "Overloaded node", "a"), ("warn", "Slow node", "b")]
    assert "Overloaded node" in page.as_html(findings)
