"""`dlaunch health-check` as a command: this machine, its options, and checks that cannot form."""

import json
import signal
import socket

import pytest

from support.jobs import Job, alive, eventually, run, write_script
from support.programs import copy_program


def check(*options, expect=0, **settings):
    return json.loads(run("health-check", "--json", *options, expect=expect, **settings).stdout)


def having(report, status):
    return [(found["name"], found["host"]) for found in report["checks"] if found["status"] == status]


def test_this_machine_is_checked_without_options(tmp_path):
    report = check("--html", tmp_path / "page.html")
    assert ("all-reduce", socket.gethostname()) in having(report, "ok")
    assert (report["version"], report["bad_nodes"], having(report, "fail")) == (1, [], [])
    assert "all-reduce" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_warning_fails_only_a_strict_check():
    few_files = ["sh", "-c", 'ulimit -n 500; exec "$@"', "sh"]
    assert check(wrap=few_files)["status"] == "warn"
    assert "ulimit" in run("health-check", "--strict", wrap=few_files, expect=1).stdout


def test_nodes_with_one_host_name_are_told_apart_and_printed_once():
    report, name = check("--hosts", "localhost,localhost:2"), socket.gethostname()
    across = [found for found in report["checks"] if found["name"] == "all-reduce-across"]
    assert [(found["host"], found["status"]) for found in across] == [(name, "ok"), (f"{name}#2", "ok")]
    assert "3 ranks" in across[0]["detail"]


def test_endpoints_alone_are_all_that_is_probed(closed_port):
    with socket.create_server(("127.0.0.1", 0)) as server:
        up, down = (f"127.0.0.1:{port}" for port in (server.getsockname()[1], closed_port))
        report = check("--endpoints", f"{up},{down}", expect=1)
    assert (having(report, "ok"), report["bad_nodes"]) == ([("endpoint", up)], [down])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--nnodes", "2"], "add --store"),
        (["--env", "X"], "NAME=VALUE"),
        (["--endpoints", "nowhere"], "--endpoints"),
        (["--html", "/"], "cannot write"),
        (["--hosts", "localhost", "--python", "/no/python"], "cannot find --python"),
    ],
)
def test_bad_usage_is_no_finding(options, complaint):
    job = run("health-check", "--json", *options, expect=2)
    assert complaint in job.stderr and not job.stdout and "Traceback" not in job.stderr


@pytest.mark.slow
def test_the_check_ends_when_no_prober_is_left_to_keep_the_time(tmp_path):
    freeze = (
        "import os, sys\nif any(word.endswith('.prober') for word in sys.orig_argv): os.kill(os.getpid(), 19)"
    )
    write_script(tmp_path, freeze, "sitecustomize.py")
    limits = ["--join-timeout", 1, "--time-limit", 0.1, "--node-timeout", 1]
    report = check("--hosts", "localhost", "--env", f"PYTHONPATH={tmp_path}", *limits, expect=1)
    assert report["status"] == "fail" and report["checks"][-1]["fix"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--hosts", "localhost,localhost"]])
def test_ctrl_c_leaves_nothing_behind(options, tmp_path):
    copy_program(tmp_path, "health/hang_all_reduce.py", "sitecustomize.py")
    (temporary := tmp_path / "tmp").mkdir()
    env = {"PYTHONPATH": str(tmp_path), "TMPDIR": str(temporary)}
    env |= {"HANG_FILE": str(tmp_path / "hangs"), "HANG_ON": "two nodes" if options else "one node"}
    with Job("health-check", *options, env=env) as job:
        eventually((tmp_path / "hangs").exists, what=lambda: job.output)
        family = job.descendants()
        job.process.send_signal(signal.SIGINT)
        assert job.wait() == 130, job.output
        eventually(lambda: not any(alive(member.pid) for member in family), 10)
    assert "Traceback" not in job.output and not list(temporary.iterdir())
