"""Output that goes to a pipe or a file keeps its bytes."""

import os
import pty
import random

import pytest

from support.jobs import Job, run, write_script
from support.sshd import Logins

TEXT = b"a,b\r\nkept?\rlast\n\n\xff\xfe\x00\r\r\n"
BINARY = TEXT + b"\r1%\r2%\n" + random.Random(0).randbytes(1 << 18) + b"x" * 2_500_000 + b"\rno newline\x1e"
SOURCE = """
    import sys
    data = open("data", "rb").read()
    for name in sys.argv[1:]:
        getattr(sys, name).buffer.write(data)
    """


def prepare(folder, data):
    (folder / "data").write_bytes(data)
    return write_script(folder, SOURCE).name


def test_one_ranks_streams_are_its_very_bytes(tmp_path):
    job = run(prepare(tmp_path, BINARY), "stdout", "stderr", cwd=tmp_path)
    assert job.raw["stdout"] == BINARY
    assert job.raw["stderr"].partition(b"\n")[2] == BINARY


def test_prefixes_are_all_that_is_added_and_logs_have_none(tmp_path):
    job = run("--nproc", 2, "--log-dir", "logs", prepare(tmp_path, TEXT), "stdout", cwd=tmp_path)
    lines = job.raw["stdout"].split(b"\n")
    for rank in range(2):
        assert b"".join(line[4:] + b"\n" for line in lines if line.startswith(b"[%d] " % rank)) == TEXT
        (log,) = tmp_path.glob(f"logs/*/*/rank-{rank}.log")
        assert log.read_bytes() == TEXT


@pytest.mark.slow
def test_bytes_are_kept_over_ssh(make_cluster):
    cluster = make_cluster(1)
    logins = cluster.enter_context(Logins(cluster))
    script = prepare(cluster.folder, BINARY)
    job = cluster.launch(cluster.infra, "--hosts", "node0", script, "stdout", "stderr", env=logins.env)
    assert job.wait() == 0
    assert job.raw["stdout"] == BINARY
    assert BINARY in job.raw["stderr"]


@pytest.mark.parametrize("hosts", [[], pytest.param(["--hosts", "localhost"], marks=pytest.mark.slow)])
def test_a_terminal_gets_the_last_frame_with_its_prefix_and_the_log_gets_all(tmp_path, hosts):
    ours, theirs = pty.openpty()
    script = prepare(tmp_path, b"1%\r2%\r3%\n")
    with Job(*hosts, "--nproc", 2, "--log-dir", "logs", script, "stdout", stdout=theirs, cwd=tmp_path) as job:
        assert job.wait() == 0
    os.write(theirs, b"end\n")
    with open(ours, "rb") as terminal:
        assert sorted(iter(terminal.readline, b"end\r\n")) == [b"[0] 3%\r\n", b"[1] 3%\r\n"]
    os.close(theirs)
    assert {log.read_bytes() for log in tmp_path.glob("logs/*/*/rank-*.log")} == {b"1%\r2%\r3%\n"}
