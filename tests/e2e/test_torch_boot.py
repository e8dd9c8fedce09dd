"""torch boots through the job's store, and scripts that go their own way still do."""

import collections
import os
import re
import sys

import pytest

from support import needs
from support.jobs import Job, run, write_script
from support.programs import line_of, program

ABSENT = "torch_store/absent.py"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(job):
    return re.findall(r"^dlaunch: (?:attempt|job) \w+ failed: (.*\n(?:  .*\n)*)", job.stderr, re.MULTILINE)


def test_each_attempt_and_each_initialisation_has_fresh_keys():
    needs.package("torch")
    job = run("--nproc", 3, "--max-restarts", 1, program("torch_store/many_ways.py"))
    assert collections.Counter(re.findall(r"\w[\w ]*: \d .*", job.stdout)) == {
        **{f"{way}: 3 dlaunch": 3 for way in ("first attempt", "again", "tcp", "mesh")},
        "fork: 3 dlaunch": 6,
        "two of them: 2 dlaunch": 2,
        "own port: 3 rank 0": 3,
    }


def test_all_go_to_rank_0_when_any_does():
    needs.package("torch")
    script = program("torch_store/who_serves.py")
    job = run("--nproc", 2, "--max-restarts", 2, "-v", script, "0:alias", "1:alias", "1:none")
    for attempt, at_master_port in enumerate([True, True, False]):
        assert job.stdout.count(f"attempt {attempt}: at MASTER_PORT {at_master_port}") == 2
    assert "rank 0 serves torch's store, as some rank went to MASTER_PORT" in job.stderr

    job = run("--nproc", 2, "--preload", "none", "-v", script, "1:version")
    assert job.stdout.count("at MASTER_PORT True") == 2
    assert "the protocol of torch 2.99.0 is not known" in job.stderr


def test_a_join_that_hangs_names_the_missing_rank():
    needs.package("torch")
    calls = ["init_process_group:2", "new_group:2", "init_process_group:600", "new_group:600"]
    job = run("--nproc", 3, "--max-restarts", 3, "--stall-timeout", 4, program(ABSENT), *calls, expect=124)
    place = f"{program(ABSENT)}:{line_of(ABSENT, 'def prepare') + 1} in prepare"
    for call, verdict in zip(calls, verdicts(job), strict=True):
        headline = verdict.partition("\n")[0]
        assert re.search(rf"rank 1 on .*{re.escape(place)}.* {call.partition(':')[0]}\b", headline), verdict
    assert "waiting for rank 1 to join. 2/3 ranks joined." in verdicts(job)[0]


def test_it_names_the_missing_rank_of_a_program_too():
    needs.package("torch")
    line = f'[ $RANK = 1 ] && exec sleep 600; "$0" {program(ABSENT)} init_process_group:600'
    with Job("--nproc", 2, "--stall-warn", 1, "sh", "-c", line, sys.executable) as job:
        job.expect("rank 0 waits in init_process_group")
    assert re.search(r"rank 1 on \S+ is running", job.stderr)


@pytest.mark.parametrize(
    ("line", "inherited"),
    [
        ("true", ""),
        ("true", "own"),
        ("export PYTHONPATH=$PYTHONPATH:own", ""),
        ("export PYTHONPATH=${PYTHONPATH:-own}", ""),
    ],
)
def test_python_behind_a_program_finds_the_same_modules(tmp_path, monkeypatch, line, inherited):
    (tmp_path / "own").mkdir()
    write_script(tmp_path / "own", "", "sitecustomize.py")
    source = "import sys; print(sys.path, sys.modules.get('sitecustomize'))"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    env = {"PYTHONPATH": os.path.abspath(inherited)} if inherited else {}
    words = ["sh", "-c", f'{line}; "$0" {write_script(tmp_path, source)}', sys.executable]
    alone = run(command=words, env=env).stdout
    job = run("--nproc", 2, *words, env=env)
    assert job.stdout.count(alone) == 2
    assert "Error" not in job.stderr
