"""Jobs whose nodes meet in a real Redis."""

import contextlib

import psutil
import pytest

from support.jobs import Job, alive, eventually, run, write_script
from support.programs import program
from support.redis import PASSWORD


@pytest.fixture
def start(redis, tmp_path):
    """Starts two nodes, and returns them once their ranks have met."""
    script = program("store/take_tickets.py")

    def start(job_id, name, gate, *options):
        words = ("--nnodes", 2, "--nproc", 1, "--job-id", job_id, "--node-timeout", 4, *options)
        nodes = [
            stack.enter_context(Job(*store, *words, script, name, tmp_path / gate))
            for store in (("--store", redis.url), ("run", f"--store={redis.url}"))
        ]
        for node in nodes:
            node.expect("met as ")
        return nodes

    with contextlib.ExitStack() as stack:
        yield start


def family(node):
    return [psutil.Process(node.process.pid), *node.descendants()]


def assert_ended(nodes, name, status=0):
    for node in nodes:
        assert node.wait() == status, node.output
        assert f"met as {name}\n" in node.stdout
        assert "tickets 22\n" in node.stdout
        assert PASSWORD not in node.output


def test_two_jobs_share_a_redis_outlast_dropped_connections_and_show_no_secret(redis, start, tmp_path):
    logs = tmp_path / "logs"
    good = start("job", "good", "go.0")
    bad = start("job2", "bad", "go.3", "-v", "--log-dir", logs, "--report", logs / "report.json")
    for process in [member for node in good + bad for member in family(node)]:
        assert PASSWORD not in " ".join(process.cmdline())
    assert redis.keys_without_expiry() == []

    def drop_several():
        """Clients that were dropped one by one, as soon as each came back, would lose the store."""
        others = len(redis.call("CLIENT", "LIST", "TYPE", "normal").splitlines()) - 1
        return others >= 4 and redis.call("CLIENT", "KILL", "TYPE", "normal") >= 4

    for _ in range(3):
        eventually(drop_several)
    (tmp_path / "go.3").touch()
    assert_ended(bad, "bad", 3)
    (tmp_path / "go.0").touch()
    assert_ended(good, "good")
    written = [path.read_text() for path in logs.rglob("*") if path.is_file()]
    assert len(written) >= 3
    assert PASSWORD not in "".join(written)
    assert redis.call("KEYS", "*tickets") == []


def test_a_killed_job_leaves_nothing_that_its_rerun_reads(redis, start, tmp_path):
    killed = start("job", "killed", "never.0")
    processes = [member for node in killed for member in family(node)]
    for node in killed:
        node.process.kill()
    eventually(lambda: not any(alive(process.pid) for process in processes))
    assert redis.call("KEYS", "*tickets")
    assert redis.keys_without_expiry() == []
    (tmp_path / "go.0").touch()
    assert_ended(start("job", "rerun", "go.0"), "rerun")


def test_several_nodes_must_name_their_job(redis, tmp_path):
    job = run("--nnodes", 2, "--store", redis.url, write_script(tmp_path, ""), expect=2)
    assert "--job-id" in job.stderr
    assert PASSWORD not in job.output


def test_a_wrong_password_ends_the_job_at_once(redis, tmp_path):
    job = run("--store", redis.url.replace(PASSWORD, PASSWORD * 2), write_script(tmp_path, ""), expect=125)
    assert "refused the user or the password" in job.stderr
    assert PASSWORD not in job.output


def test_the_last_store_option_counts_and_the_scripts_own_is_left_alone(redis, tmp_path):
    script = write_script(tmp_path, "import sys; print(*sys.argv[1:])")
    stores = ("--store", redis.url.replace(PASSWORD, "wrong"), "--env", "A=--store", "--store", redis.url)
    job = run(*stores, "--no-prefix", script, "--store", "me@its-own")
    assert job.stdout == "--store me@its-own\n"


@pytest.mark.parametrize(
    "words",
    [
        "--nproc URL job.py",
        "--stor=URL job.py",
        "--store URL --nproc none job.py",
        "--store URL/x job.py",
        "--job-id --store URL job.py",
        "--log-dir --store URL job.py",
        "URL job.py",
        "store URL",
        "store serve URL",
        "store serve --listen URL",
    ],
)
def test_a_mistaken_command_line_does_not_echo_the_password(tmp_path, words):
    write_script(tmp_path, "")
    job = run(*words.replace("URL", f"redis://:{PASSWORD}@127.0.0.1:0").split(), cwd=tmp_path, expect=2)
    assert job.stderr
    assert PASSWORD not in job.output
