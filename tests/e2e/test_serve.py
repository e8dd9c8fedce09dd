"""`dlaunch store serve`, and how subcommands are told from scripts."""

import resource
import signal
import socket
import sys

import pytest

from dlaunch.store import StoreDenied, StoreError, connect
from support.jobs import Job, run, write_script

LOCAL = ("--listen", "127.0.0.1:0")


def url_of(server):
    server.expect("\n")
    assert server.stdout.startswith("tcp://"), server.output
    return server.stdout.splitlines()[0]


def test_a_served_store_outlives_jobs_and_keeps_its_limits(tmp_path):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))

    token = write_script(tmp_path, "the-token", "token")
    script = write_script(tmp_path, "import os; print('rank', os.environ['RANK'])")
    options = (*LOCAL, "--token-file", token, "--memory-limit", "1MiB")
    with Job("store", "serve", *options, preexec_fn=few_files) as server:
        url = url_of(server)
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1000, 1000)
        node = ("--store", url, "--token-file", token, "--nnodes", 2, "--nproc", 1)
        assert "--job-id" in run(*node, script, expect=2).stderr
        too_many = run(*node, "--job-id", "large", "--nnodes", 12_500, script, expect=2).stderr
        assert "--node-timeout is raised from 15s to 65s" in too_many
        assert "may open 1000 files, too few for 12500 nodes" in too_many and "to 100000" in too_many
        with Job(*node, "--job-id", "j", script) as first:
            second = run(*node, "--job-id", "j", script)
            assert first.wait() == 0
        assert {first.stdout.split()[-1], second.stdout.split()[-1]} == {"0", "1"}
        with pytest.raises(StoreDenied):
            connect(url, token="another")
        with connect(url, token="the-token") as store, pytest.raises(StoreError, match="limit of 1 MiB"):
            store.set("k", bytes(1 << 20))


@pytest.mark.parametrize(
    ("listen", "stop"), [("127.0.0.1:0", signal.SIGTERM), ("[::1]:0", signal.SIGINT), ("localhost:0", 15)]
)
def test_it_prints_a_usable_url_and_ends_cleanly(listen, stop):
    with Job("store", "serve", "--no-auth", "--listen", listen) as server:
        with connect(url := url_of(server), token="") as store:
            assert store.add("n", 1) == 1
            server.process.send_signal(stop)
            assert server.wait() == 0
        assert server.output == url + "\n"


def test_on_every_address_its_url_works_from_another_host(make_cluster, tmp_path):
    cluster = make_cluster(1)
    script = write_script(tmp_path, "print('ran')")
    for listen in ((), ("--listen", "0.0.0.0:0"), ("--listen", "infra:0")):
        url = url_of(cluster.launch(cluster.infra, "store", "serve", *listen))
        job = cluster.launch(cluster.hosts[0], "--store", url, "--join-timeout", 20, script)
        assert job.wait() == 0, job.output


def test_a_port_that_is_taken_is_said_to_be():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = f"127.0.0.1:{taken.getsockname()[1]}"
        job = run("store", "serve", "--listen", place, expect=125)
    assert job.output.startswith(f"dlaunch: cannot listen on {place}: the port is taken")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (("--listen", "127.0.0.1:http"), "HOST:PORT"),
        ((*LOCAL, "--memory-limit", "512"), "at least 1M"),
        ((*LOCAL, "--no-auth", "--token-file", "t"), "contradict"),
        ((*LOCAL, "--token-file", "absent"), "cannot read the token file"),
    ],
)
def test_bad_options_are_explained(options, text):
    job = run("store", "serve", *options, expect=2)
    assert text in job.stderr
    assert "Traceback" not in job.stderr


def test_help_lists_subcommands_without_importing_them():
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import dlaunch.launcher.cli as c"
    )
    job = run("--help", command=[sys.executable, "-c", f"{code}; c.main()"])
    assert "dlaunch store serve" in job.stdout
    assert "dlaunch.launcher.cli.options" in job.stdout
    assert "dlaunch.launcher.cli.serve" not in job.stdout


@pytest.mark.parametrize("words", [["store.py"], ["./store"], ["run", "store"]])
def test_a_script_may_have_the_name_of_a_subcommand(tmp_path, words):
    write_script(tmp_path, "import sys; print('script got', sys.argv[1])", words[-1])
    assert "script got serve" in run(*words, "serve", cwd=tmp_path).stdout
