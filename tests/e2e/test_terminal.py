"""dlaunch in an interactive shell."""

import os
import re
import shlex
import subprocess

import pexpect
import psutil
import pytest

from support.jobs import DLAUNCH, Job, eventually, write_script
from support.programs import copy_program

COMMAND = shlex.join(DLAUNCH)


@pytest.fixture
def shell(tmp_path):
    env = {**os.environ, "PS1": "PROMPT$ ", "TERM": "dumb"}
    launch = ["--default-signal", "bash", "--norc", "--noprofile", "-i"]
    with pexpect.spawn("env", launch, env=env, cwd=tmp_path, encoding="utf-8", timeout=30) as bash:
        bash.expect_exact("PROMPT$ ")
        yield bash
        for child in psutil.Process(bash.pid).children():
            child.kill()


def status_of_last(shell):
    shell.expect_exact("PROMPT$ ")
    shell.sendline("echo status=$?")
    shell.expect(r"status=(\d+)")
    return int(shell.match[1])


def test_stdin_goes_to_rank_0_alone(tmp_path):
    script = write_script(
        tmp_path, "import sys\nimport numpy\nprint(repr(sys.stdin.read()), sys.stdin.seekable())"
    )
    with Job("--nproc", 2, script, stdin=subprocess.PIPE) as job:
        job.process.stdin.write(b"data")
        job.process.stdin.close()
        assert job.wait() == 0
    assert sorted(job.stdout.splitlines()) == ["[0] 'data' False", "[1] '' True"]


@pytest.mark.slow
@pytest.mark.parametrize("preload", ["none", "numpy"])
def test_pdb_works_in_rank_0(tmp_path, shell, preload):
    copy_program(tmp_path, "output/breakpoint_in_rank_0.py")
    shell.sendline(f"{COMMAND} --nproc 2 --preload {preload} job.py")
    shell.expect_exact("[0] (Pdb) ")
    shell.sendline("p x * 7")
    shell.expect_exact("[0] 42")
    shell.expect_exact("[0] (Pdb) ")
    shell.sendline("c")
    shell.expect_exact("[0] end")
    assert status_of_last(shell) == 0


def test_ctrl_c_stops_the_job(tmp_path, shell):
    write_script(tmp_path, "import time\nprint('up')\ntime.sleep(600)")
    shell.sendline(f"{COMMAND} --nproc 2 job.py")
    shell.expect("] up.*] up")
    shell.sendintr()
    assert status_of_last(shell) == 130


def test_a_background_job_runs_on_and_leaves_typing_to_the_shell(tmp_path, shell):
    write_script(tmp_path, "print('up')\nprint('read', input().upper())")
    shell.sendline(f"{COMMAND} job.py &")
    shell.expect_exact("up")
    shell.sendline("echo $((6 * 7)); jobs")
    shell.expect(r"42\s+\[1\]\+\s+Running")
    shell.sendline("fg")
    shell.expect(r"fg\s+\S+ -m dlaunch")
    shell.sendline("hello")
    shell.expect_exact("read HELLO")
    assert status_of_last(shell) == 0


def test_ctrl_z_suspends_the_ranks_too(tmp_path, shell):
    write_script(tmp_path, "import os\nprint('pid', os.getpid(), '.')\ninput()")
    shell.sendline(f"{COMMAND} job.py")
    shell.expect(re.compile(r"pid (\d+) \."))
    rank = psutil.Process(int(shell.match[1]))
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    eventually(lambda: rank.status() == psutil.STATUS_STOPPED)
    shell.sendline("fg")
    eventually(lambda: rank.status() != psutil.STATUS_STOPPED)
    shell.sendline("")
    shell.expect(r"fg\s+\S+ -m dlaunch")
    assert status_of_last(shell) == 0


def test_a_secret_stays_hidden_through_ctrl_z_and_the_shell_gets_its_echo_back(tmp_path, shell):
    copy_program(tmp_path, "terminal/secret.py")
    shell.sendline(f"{COMMAND} job.py")
    shell.expect_exact("key: ")
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    shell.sendline("bg; stty -a; fg")
    shell.expect(r" echo .*-m dlaunch")
    assert shell.waitnoecho(30)
    shell.sendline("hunter2")
    shell.expect_exact("secret of 7")
    assert "hunter2" not in shell.before
    assert status_of_last(shell) == 0


def test_a_background_jobs_prompt_waits_for_the_foreground(tmp_path, shell):
    copy_program(tmp_path, "output/breakpoint_in_rank_0.py")
    shell.sendline(f"{COMMAND} --nproc 2 job.py &")
    shell.expect("dlaunch debug .* --rank 0")
    shell.sendline("echo $((6 * 7)); fg")
    shell.expect(r"42.*\[0\] \(Pdb\) ")
    shell.sendcontrol("z")
    shell.expect_exact("Stopped")
    shell.sendline("bg; read; fg")
    shell.expect("dlaunch debug .* --rank 0")
    shell.sendline("")
    shell.expect(r"-m dlaunch")
    shell.sendline("c")
    shell.expect_exact("[0] end")
    assert status_of_last(shell) == 0
