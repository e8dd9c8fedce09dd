"""Logging in: many hosts behind a real jump host, old clients, and hosts that lack our interpreter."""

import shlex
import subprocess
import sys

import pytest

from support.jobs import eventually, write_script
from support.programs import program
from support.sshd import Logins


@pytest.fixture(scope="module")
def site(two_hosts):
    """node0 is the jump host of the names `far*`, which all lead to node1."""
    with Logins(two_hosts) as logins:
        two_hosts.logins, two_hosts.ssh = logins, logins.env["DLAUNCH_SSH"]
        with open(logins.folder / "config", "a") as config:
            config.write("Host far*\nHostName node1\nProxyJump node0\nHost nowhere\nProxyJump node0\n")
        write_script(two_hosts.folder, "import sys\nprint(sys.executable)")
        yield two_hosts


def launch(site, *args, ssh=None, status=0):
    job = site.launch(site.infra, *args, env={"DLAUNCH_SSH": ssh or site.ssh})
    assert job.wait(200) == status, job.output
    return job


def log_of(site, host):
    return (site.logins.folder / f"log-{host}").read_text()


def wrapper(site, name, lines=""):
    path = write_script(site.folder, f'#!/bin/sh\n{lines}\nexec {site.ssh} "$@"\n', name)
    path.chmod(0o755)
    return str(path)


@pytest.mark.timeout(240)
def test_64_hosts_start_behind_one_jump_host_and_none_is_dropped(site):
    before = log_of(site, "node0")
    options = ["--hosts", "far[1-64]", "--nproc", 1, "--device", "cpu", "--node-timeout", "2m", "--no-prefix"]
    job = launch(site, *options, "printenv", "RANK")
    assert sorted(map(int, job.stdout.split())) == list(range(64))
    assert "MaxStartups" not in log_of(site, "node0").removeprefix(before)


def test_logins_that_the_jump_host_drops_are_tried_again(site):
    before = log_of(site, "node0")
    crowd = [*site.infra.wrap, sys.executable, program("ssh/crowd.py"), "node0"]
    with subprocess.Popen(crowd, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as others:
        assert others.stdout.readline()
        counted = wrapper(site, "counted", "echo >> tries")
        job = site.launch(site.infra, "--hosts", "far1,far2", "job.py", env={"DLAUNCH_SSH": counted})
        tries = site.folder / "tries"
        eventually(lambda: tries.exists() and len(tries.read_text()) > 2, what=lambda: job.output)
    assert job.wait() == 0, job.output
    assert "MaxStartups" in log_of(site, "node0").removeprefix(before)


@pytest.mark.parametrize(
    ("host", "fix"),
    [("nowhere", "that the jump host reaches it"), ("nobody@far1", "ssh-copy-id nobody@far1")],
)
def test_an_unknown_host_or_a_refused_key_behind_it_is_tried_once(site, host, fix):
    before = log_of(site, "node0").count("Accepted publickey")
    assert fix in launch(site, "--hosts", host, "job.py", status=125).stderr
    assert log_of(site, "node0").count("Accepted publickey") == before + 1


def test_a_client_that_knows_no_remote_command_works(site):
    refusal = "echo 'command-line: line 0: Bad configuration option: remotecommand' >&2; exit 255"
    old = wrapper(site, "old", f'case "$*" in *RemoteCommand*) {refusal};; esac')
    assert len(launch(site, "--hosts", "node0,node1", "job.py", ssh=old).stdout.splitlines()) == 2


def test_python_names_another_interpreter_for_a_host_that_lacks_ours(site):
    node1, elsewhere = site.hosts[1], site.folder / "else where"
    elsewhere.mkdir()
    python = elsewhere / "bin" / "python"
    node1.sh(f"mount --bind {sys.prefix} {shlex.quote(str(elsewhere))}; mount -t tmpfs none {sys.prefix}/bin")
    try:
        said = launch(site, "--hosts", "node1", "job.py", status=125).stderr
        assert f"python3 -m venv {sys.prefix} && {sys.prefix}/bin/python -m pip install dlaunch" in said
        assert launch(site, "--hosts", "node1", "--python", python, "job.py").stdout == f"{python}\n"
        assert (
            str(python) in launch(site, "--dry-run", "--hosts", "node1", "--python", python, "job.py").stdout
        )
    finally:
        node1.sh(f"umount {sys.prefix}/bin")
