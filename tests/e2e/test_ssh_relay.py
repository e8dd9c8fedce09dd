"""The ssh launcher's own traffic shares a connection with the ranks' output, and must not harm it."""

import os
import subprocess

import pytest

from support.jobs import Job, eventually, write_script
from support.sshd import Logins


def test_a_node_whose_output_waits_for_its_reader_is_not_taken_for_frozen(make_cluster):
    cluster = make_cluster(2)
    logins = cluster.enter_context(Logins(cluster))
    # More than the launcher and ssh hold, and less than the node holds besides.
    source = """
        import os
        if os.environ["RANK"] == "1":
            for _ in range(9000):
                print("x" * 1019)
            open("printed", "w").close()
        """
    write_script(cluster.folder, source)
    ours, theirs = os.pipe()
    options = ["--hosts", "node0,node1", "--node-timeout", 2]
    job = cluster.launch(cluster.infra, *options, "job.py", env=logins.env, stdout=theirs)
    os.close(theirs)
    with open(ours, "rb") as output:
        eventually((cluster.folder / "printed").exists, what=lambda: job.output)
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(7)
        assert len(output.read().splitlines()) == 9000
    assert job.wait() == 0, job.output


@pytest.mark.slow
def test_a_nodes_events_do_not_break_a_progress_bar(tmp_path):
    source = """
        import sys, time
        for step in range(50):  # the node's first sample comes after 4 s
            print(f"\\rstep {step}", end="", file=sys.stderr)
            time.sleep(0.1)
        """
    with Job("--hosts", "localhost", write_script(tmp_path, source)) as job:
        assert job.wait() == 0, job.output
    (bar,) = [line for line in job.stderr.split("\n") if "step" in line]
    assert bar.endswith("\rstep 49")


@pytest.mark.slow
def test_a_health_check_names_the_login_that_it_waits_for():
    env = {"DLAUNCH_SSH": "sh -c 'exec sleep 99'"}
    with Job("health-check", "--hosts", "someone-else@localhost", env=env) as job:
        job.expect("waiting for the login to someone-else@localhost", timeout=20)
