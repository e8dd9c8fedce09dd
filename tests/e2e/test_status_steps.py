"""What `status` and its page show of a real job's steps."""

import json
import os
import re

import pexpect

from support import scrapes
from support.browser import chromium
from support.jobs import DLAUNCH, eventually
from support.programs import copy_program
from support.sshd import Logins

FETCH = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); c.request('GET', '/metrics'); "
FETCH += "print(c.getresponse().read().decode())"


def test_a_job_over_ssh_is_shown_while_it_steps_and_after_its_end(make_cluster, tmp_path):
    """The hosts share no home with the launcher, so the last page has only what that has heard."""
    cluster = make_cluster(2)
    logins, page = cluster.enter_context(Logins(cluster)), tmp_path / "job.html"
    script = copy_program(tmp_path, "control/steps_until_told.py")
    options = ("--hosts", "node0,node1", "--max-restarts", 1, "--metrics", 9400)
    job = cluster.launch(cluster.infra, *options, script, env=logins.env)

    def status(*args):
        done = cluster.launch(cluster.infra, "status", *args)
        assert done.wait() == 0, done.output
        return done.stdout

    def with_waiting(attempts):
        def shown():
            found = json.loads(status("--json", "--html", page))["job"]
            shares = [rank["waiting"] for rank in found["ranks"] if rank["waiting"] is not None]
            is_stepping = found["attempts"] == attempts and found["rate"]
            return is_stepping and len(shares) == 2 and shares[0] > shares[1] and found

        return eventually(shown, 60, lambda: job.output)

    job.expect("ready", 2)
    first = with_waiting(1)
    assert first["step_source"] == "state" and first["steps"] > 0 and first["rate"] < 30
    for rank, host in enumerate(cluster.hosts):
        metrics = scrapes.parse(host.sh(f'{DLAUNCH[0]} -c "{FETCH}" 127.0.0.1:9400'))
        assert metrics["steps_total"] > 0 and metrics["nodes"] == 2
        assert [key for key in metrics if key.startswith("rank_waiting")] == [f"rank_waiting_ratio {rank}"]

    (tmp_path / "fail").touch()
    job.expect("ready", 4)
    assert with_waiting(2)["restarts"] == 1
    running = page.rename(tmp_path / "running.html")

    command, env = (
        [*cluster.infra.wrap, *DLAUNCH, "status", "--watch", "--html", str(page)],
        {"TERM": "xterm"},
    )
    with pexpect.spawn(command[0], command[1:], env=os.environ | env, timeout=60) as watch:
        watch.expect(r"step [\d,]+, [\d.]+ steps/s.*RANK.*WAIT.*MEMORY")
        (tmp_path / "done").touch()
        watch.expect(pexpect.EOF)
    assert job.wait() == 0 and watch.exitstatus == 0
    steps = re.search(r"([\d,]+) steps, ", job.stderr)[1].replace(",", "")

    with chromium(tmp_path / "profile") as browser:
        for path, verdict in ((running, "Running"), (page, "Succeeded")):
            browser.open(path)
            assert browser.each("h1") == [verdict] and len(browser.boxes("polyline")) == 2
            failed, last = browser.each(".cause")
            assert "rank 1 on node1 raised ValueError: <b>bad batch</b>" in failed and verdict.lower() in last
            assert {tip.split(" at ")[0] for tip in browser.each(".cell")} == {"rank 0", "rank 1"}
        assert browser.each("dd")[0].replace(",", "") == steps and browser.complaints() == []
