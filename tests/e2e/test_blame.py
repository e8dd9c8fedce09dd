"""Blame rests on evidence, and the verdict says each thing once, in words that cannot drive a terminal."""

import json
import re
import sys

import pytest

from support import needs
from support.jobs import Job, run, write_script
from support.programs import line_of, program
from support.sshd import Logins

HEADER = "Traceback (most recent call last):"
TORCH_TIMEOUTS = "blame/torch_timeouts.py"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verdicts(job):
    """Of each attempt, with the lines that follow the headline."""
    return re.findall(r"^dlaunch: (?:attempt|job) \w+ failed: (.*\n(?:  .*\n)*)", job.stderr, re.MULTILINE)


def place(name, text, function):
    return f"{program(name)}:{line_of(name, text)} in {function}"


def in_prepare(name):
    return f"{program(name)}:{line_of(name, 'def prepare') + 1} in prepare"


@pytest.mark.parametrize(
    "failure",
    [
        "raise ConnectionRefusedError(111, 'Connection refused')",
        "raise RuntimeError('[gloo/transport/tcp/pair.cc:553] Connection closed by peer')",
        "sys.exit('the data server: connection reset, socket closed')",
        "print('BrokenPipeError: connection closed by peer', file=sys.stderr); os._exit(1)",
    ],
)
def test_words_alone_do_not_make_an_error_another_ranks_fault(failure):
    (verdict,) = verdicts(run("--nproc", 3, program("blame/own_error_inside_except.py"), failure, expect=1))
    assert verdict.startswith("rank 2 on")


def test_a_caught_exception_is_not_blamed_for_a_real_victim():
    needs.package("torch")
    (verdict,) = verdicts(run("--nproc", 3, program("blame/leave_beside_except.py"), expect=1))
    assert re.match(r"rank 2 on \S+ exited with status 0", verdict)


def timeouts(backend, *ways):
    needs.package("torch")
    options = ["--nproc", 3, "--max-restarts", len(ways) - 1]
    found = verdicts(run(*options, program(TORCH_TIMEOUTS), backend, *ways, expect=1))
    return dict(zip(ways, found, strict=True))


@pytest.mark.parametrize(
    ("backend", "ways"),
    [
        ("gloo", ["subgroup", "async", "store", "new_group"]),
        ("dlaunch", ["subgroup", "async", "handle", "subgroup-handle", "subgroup-future", "monitored"]),
    ],
)
def test_a_timeout_names_the_awaited_rank_or_each_ranks_call(backend, ways):
    found = timeouts(backend, *ways, "different")
    different = found.pop("different")
    for way, verdict in found.items():
        headline = verdict.partition("\n")[0]
        assert "waited for rank 2 on" in headline and in_prepare(TORCH_TIMEOUTS) in headline, (way, verdict)
        assert "unrelated_work" not in verdict
        assert "raise the timeout" in verdict and "FileNotFoundError" not in verdict
    assert backend == "gloo" or "until recv timed out" in found["handle"]
    assert "in different collectives" in different
    for call, text in (("broadcast", "dist.broadcast"), ("all_reduce", "torch.ones(2)")):
        assert re.search(rf"waiting in {call}\n.*line {line_of(TORCH_TIMEOUTS, text)},", different), different


def test_every_node_names_the_awaited_rank_of_another_node(make_cluster, tmp_path):
    cluster, name = make_cluster(2), "blame/late_for_our_group.py"
    command = [
        "--nnodes",
        2,
        "--nproc",
        1,
        "--max-restarts",
        1,
        "--store",
        "tcp://node0:29400",
        program(name),
    ]
    jobs = [cluster.launch(host, "--report", tmp_path / host.name, *command) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [1, 1]
    group, store = verdicts(jobs[0])
    assert verdicts(jobs[1])[0] == group
    for verdict in (group, store):
        assert f"waited for rank 1 on node1, at {in_prepare(name)}" in verdict
    assert "dlaunch.init(timeout=SECONDS)" in group and "the call's timeout=SECONDS" in store
    cause = json.loads((tmp_path / "node0").read_text())["cause"]
    assert (cause["kind"], cause["rank"], cause["host"]) == ("stall", 1, "node1")


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("def broken(:", ["job.py"]),
        ("def broken(:", ["-m", "job"]),
        ("import broken", ["job.py"]),
        ("import importlib; importlib.import_module('broken')", ["job.py"]),
    ],
)
def test_source_that_does_not_compile_cancels_restarts_and_says_so(tmp_path, source, command):
    write_script(tmp_path, source)
    write_script(tmp_path, "if True:\npass", "broken.py")
    (verdict,) = verdicts(run("--nproc", 1, "--max-restarts", 3, *command, expect=1))
    assert "3 restarts cancelled" in verdict


@pytest.mark.parametrize(
    "source",
    [
        "from xml.etree import ElementTree; ElementTree.fromstring('<half')",
        "import ast; ast.literal_eval('[1,')",
        "compile('1 +', __file__, 'exec')",
        "import raises",
    ],
)
def test_a_syntax_error_in_data_is_worth_a_restart(tmp_path, source):
    write_script(tmp_path, "raise SyntaxError('not a PNG file')", "raises.py")
    script = write_script(
        tmp_path, f"import os\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': {source}"
    )
    assert "cancelled" not in run("--nproc", 1, "--max-restarts", 1, script).stderr


@pytest.mark.parametrize("command", [["job.py"], ["-m", "job"], ["-m", "json.absent"]])
def test_a_missing_module_names_the_interpreter(tmp_path, command):
    write_script(tmp_path, "import absent")
    assert sys.executable in verdicts(run("--nproc", 1, *command, expect=1))[0]


@pytest.mark.parametrize(
    ("nproc", "source", "is_named"),
    [(16, "from mpi4py import MPI", True), (2, "from mpi4py import MPI", False), (16, "pass", False)],
)
def test_a_crash_of_mpi_points_at_dev_shm_when_that_is_too_small(tmp_path, nproc, source, is_named):
    needs.root()
    in_docker = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    script = write_script(tmp_path, f"import ctypes\n{source}\nctypes.string_at(0)")
    with Job("--nproc", nproc, script, wrap=in_docker) as job:
        assert job.wait() > 128
    assert bool(re.search(r"/dev/shm is .*64 MiB.*--shm-size", verdicts(job)[0])) == is_named


@pytest.mark.parametrize("how", [[], ["--no-python", sys.executable]], ids=["script", "program"])
def test_a_traceback_is_shown_once_and_the_report_keeps_it(tmp_path, how):
    script = write_script(tmp_path, "raise ValueError('bad batch')")
    job = run("--nproc", 1, "--report", "r.json", *how, script, expect=1)
    assert job.stderr.count(HEADER) == 1
    assert f"{script}:1 in <module>" in verdicts(job)[0] and "ValueError: bad batch" in verdicts(job)[0]
    assert HEADER in json.loads((tmp_path / "r.json").read_text())["cause"]["detail"]


def test_ranks_that_raise_alike_show_one_traceback_and_log_their_own(tmp_path):
    job = run("--nproc", 4, "--log-dir", "logs", program("blame/same_traceback.py"), expect=1)
    assert job.stderr.count(HEADER) == 1
    assert all(f"[{rank}] ValueError: bad batch {rank}\n" in job.stderr for rank in range(4))
    assert [HEADER in log.read_text() for log in tmp_path.glob("logs/*/*/*.log")] == [True] * 4


@pytest.mark.parametrize(
    ("options", "before"),
    [
        (["--redirects", 3, "--log-dir", "logs"], ""),
        ([], "sys.excepthook = lambda *_: None"),
        ([], "sys.stderr = open('own.log', 'w')"),
        ([], "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)"),
    ],
)
def test_the_verdict_has_a_traceback_that_the_console_lacks(tmp_path, options, before):
    script = write_script(tmp_path, f"import os, sys\n{before}\nraise ValueError('bad batch')")
    job = run("--nproc", 1, *options, script, expect=1)
    assert job.stderr.count(HEADER) == verdicts(job)[0].count(HEADER) == 1


def test_a_failed_attempt_explains_the_number_of_its_folder():
    job = run("--nproc", 1, "--max-restarts", 1, "--log-dir", "logs", "false", expect=1)
    for number, verdict in enumerate(verdicts(job)):
        assert re.search(rf"attempt-{number}/.*count from 0: this is attempt {number + 1}", verdict)


def test_nothing_that_a_rank_says_drives_the_terminal_in_our_words(tmp_path):
    odd = "a\x1b[2J\x9b\u202e\rdlaunch: forged\ndlaunch: forged"
    source = f"exec(compile('raise ValueError(odd)', odd := {odd!r}, 'exec'))"
    options = ["--nproc", 1, "--job-id", "odd", "--redirects", 3, "--log-dir", odd]
    said = run(*options, write_script(tmp_path, source), expect=1).stderr
    assert r"raised ValueError: a\x1b[2J\x9b\u202e\rdlaunch: forged" in said
    for text in (said, run("status", "odd").stdout, run(f"{odd}.py", expect=2).stderr):
        assert text.replace("\n", "").isprintable()
        assert "\ndlaunch: forged" not in text


def test_a_hosts_name_cannot_drive_the_terminal_in_any_command(make_cluster):
    cluster = make_cluster(2)
    env = cluster.enter_context(Logins(cluster)).env
    (cluster.folder / "name").write_text("odd\x1b[2J\x9b\rname")
    cluster.hosts[1].sh("cat name > /proc/sys/kernel/hostname")
    script = write_script(
        cluster.folder,
        """
        import os, time, dlaunch
        comm = dlaunch.init()
        if comm.rank == 0:
            comm.barrier()
        elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise ValueError
        time.sleep(600)
        """,
    )

    def start(*words):
        return cluster.launch(cluster.infra, *words, env=env)

    def finished(*words):
        (job := start(*words)).wait()
        return job

    hosts = ["--hosts", "node0,node1", "--nproc", 1]
    job = start(*hosts, "--job-id", "odd", "--max-restarts", 1, "--stall-warn", 0.5, script)
    job.expect("attempt 2")
    job.expect("stall:", job.output.partition("attempt 2")[0].count("stall:") + 1)
    commands = [finished("status", "odd"), finished("stacks", "odd")]
    finished("stop", "odd"), job.wait()
    commands += [finished("status", "odd"), finished("health-check", *hosts)]
    assert r"attempt 1 failed: rank 1 on odd\x1b[2J\x9b\rname" in job.stderr
    for each in (job, *commands):
        assert re.search(r"odd\S+name", each.output), each.output
        assert each.output.replace("\n", "").isprintable(), each.output
