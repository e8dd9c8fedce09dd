"""What people expect of any command: a dry run, completion, suggestions, a version, NO_COLOR."""

import json
import os
import re
import shlex
import sys
import venv

import pexpect
import pytest

import dlaunch
from support import needs
from support.jobs import DLAUNCH, run, write_script
from support.programs import copy_program, program

COLOUR = re.compile(r"\x1b\[(\d+;)*([349]\d|10\d)(;\d+)*m")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DEVICE", "cpu")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write_script(tmp_path, "import json, os; print(json.dumps(dict(os.environ)))", "train.py")


def planned(line, **options):
    """The text of a dry run, and for each rank its line and its variables. It must leave no file."""
    before = os.listdir()
    text = run("--dry-run", *shlex.split(line), **options).stdout
    assert os.listdir() == before
    ranks = []
    for node in text.split("\n\n")[1:]:
        blocks = re.findall(r"^  (\S.*)((?:\n    .*)*)", node, re.M)
        parsed = [(head, dict(word.split("=", 1) for word in shlex.split(body))) for head, body in blocks]
        shared = dict(parsed).get("each of them:", {})
        ranks += [(head, env | shared) for head, env in parsed if head.startswith("rank")]
    return text, ranks


def test_a_dry_run_shows_what_the_real_ranks_get():
    line = "--nproc 2 --no-prefix --env 'A=b c' --log-dir logs --report out/report.json train.py --lr 0.1"
    _, ranks = planned(line)
    assert [head for head, _ in ranks] == [
        f"rank {n} on cpu: {sys.executable} train.py --lr 0.1" for n in (0, 1)
    ]
    real = sorted(map(json.loads, run(*shlex.split(line)).stdout.splitlines()), key=lambda env: env["RANK"])
    for (_, shown), env in zip(ranks, real, strict=True):
        added = {name for name in env.keys() - os.environ.keys() if not name.startswith("DLAUNCH_ATTEMPT_")}
        assert added - {"LC_CTYPE"} <= shown.keys()
        assert {name: value for name, value in shown.items() if value != "<later>"}.items() <= env.items()
        assert (shown["A"], shown["WORLD_SIZE"], shown["MASTER_PORT"]) == ("b c", "2", "<later>")


def test_a_dry_run_shows_no_secret():
    line = "--store redis://:hunter2@localhost:1 --env HF_TOKEN=hunter2 --env DB=pg://me:hunter2@db train.py"
    text, [(_, env)] = planned(line, env={"DLAUNCH_TOKEN": "hunter2"})
    assert "hunter2" not in text and (env["HF_TOKEN"], env["DB"]) == ("***", "pg://***@db")


@pytest.mark.parametrize(
    ("line", "numbers", "size"),
    [
        ("--nproc 2 --nnodes 3 --node-rank 1 --store tcp://localhost:1", ["2", "3"], "6"),
        ("--nproc 1 --nnodes 2:3 --store tcp://localhost:1", ["<later>"], "<later>"),
        ("--hosts localhost:2,localhost:1", ["0", "1", "2"], "3"),
    ],
)
def test_a_dry_run_of_several_nodes_marks_what_is_open(line, numbers, size):
    _, ranks = planned(f"{line} train.py")
    assert [env["RANK"] for _, env in ranks] == numbers
    assert {(env["WORLD_SIZE"], env["MASTER_ADDR"]) for _, env in ranks} == {(size, "<later>")}


def test_a_dry_run_translates_flags():
    _, ranks = planned("--nproc_per_node=2 --master_port=29511 --tee=3 train.py")
    assert ranks[0][1]["TORCHELASTIC_ERROR_FILE"] == "<later>"
    assert [(env["MASTER_PORT"], env["OMP_NUM_THREADS"]) for _, env in ranks] == [("29511", "1")] * 2


def test_a_dry_run_under_slurm_starts_no_step():
    needs.program("srun")
    batch = {"JOB_ID": "41", "JOB_NODELIST": "n[1-2]", "NTASKS": "3", "TASKS_PER_NODE": "2,1"}
    text, ranks = planned("train.py", env={f"SLURM_{name}": value for name, value in batch.items()})
    assert "srun --nodes=2" in text and "\nn1: 2 ranks" in text and "\nn2: 1 rank" in text
    assert [env["GROUP_RANK"] for _, env in ranks] == ["0", "0", "1"]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("statsu", "`dlaunch status`?"),
        ("helth --json", "`dlaunch health-check`?"),
        ("-v stop", "goes before the options"),
        ("trian.py", "mean train.py?"),
        ("--nprocs 2 train.py", "mean --nproc?"),
        ("-verbose train.py", "-verbose. Did you mean --verbose?"),
        ("status --jsno", "mean --json?"),
        ("health-check --strct", "mean --strict?"),
        ("store serve --lisen :0", "mean --listen?"),
        ("--dry-run absent.py", "cannot open the script"),
    ],
)
def test_a_mistyped_word_brings_up_the_right_one(line, meant):
    assert meant in run(*line.split(), expect=2).stderr


def test_version_is_ours_only_before_the_script():
    assert run("--version").stdout == f"dlaunch {dlaunch.__version__}\n"
    assert "train.py --version" in planned("train.py --version")[0]


@pytest.mark.parametrize("line", ["list", "list --json", "status j", "--help", "--dry-run job.py"])
def test_a_full_or_closed_output_gives_no_traceback(line, tmp_path):
    run("--job-id", "j", write_script(tmp_path, ""))
    full = run(*line.split(), wrap=["sh", "-c", '"$@" >/dev/full', "sh"], cwd=tmp_path, expect=125)
    assert full.stderr == "dlaunch: cannot write the output: No space left on device\n"
    assert run(*line.split(), wrap=["sh", "-c", '"$@" >&-', "sh"], cwd=tmp_path).stderr == ""


def test_bash_completes_subcommands_options_choices_and_paths():
    env = {**os.environ, "PS1": "ready> ", "TERM": "dumb"}
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    with pexpect.spawn(needs.program("bash"), ["--norc"], env=env, encoding="utf-8", timeout=30) as bash:
        bash.sendline('eval "$(_DLAUNCH_COMPLETE=bash_source dlaunch)"')
        for typed, completed in [
            ("hea", "health-check "),
            ("log", "logs "),
            ("logs --fo", "logs --follow "),
            ("--dry", "--dry-run "),
            ("--device g", "--device gpu "),
            ("store serve --li", "store serve --listen "),
            ("--nproc 2 tr", "--nproc 2 train.py "),
            ("train.py --data tr", "train.py --data train.py "),
        ]:
            bash.send(f"dlaunch {typed}\t")
            bash.expect_exact(f"dlaunch {completed}")
            bash.sendcontrol("u")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_is_respected_on_a_terminal(no_color):
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    for words in (["--job-id", "j", "--no-python", "false"], ["status", "j"]):
        output = pexpect.run(shlex.join([*DLAUNCH, *words]), env=env, encoding="utf-8", timeout=60)
        assert "status 1" in output and bool(COLOUR.search(output)) != bool(no_color)


def test_ranks_run_in_an_environment_that_lacks_dlaunch(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    script = program("environment/raise_without_dlaunch.py")
    for preload in ("none", "decimal"):
        words = ["--nproc", 2, "--python", "bare/bin/python", "--preload", preload, script]
        job = run(*words, expect=1, env={"PYTHONPATH": ""})
        assert re.search(f"rank 1 on .* raised KeyError: '{tmp_path}/bare'", job.stderr)


def test_pytest_mpi_runs_a_suite_in_every_rank(tmp_path):
    copy_program(tmp_path, "mpi/pytest_suite.py", "test_sum.py")
    env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    assert run("-n", 4, "pytest", "--with-mpi", env=env).stdout.count("1 passed") == 4
