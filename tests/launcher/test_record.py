"""The record of a run: what is written, how it is read, and what is kept."""

import dataclasses
import json
import os
import stat
import threading
import time
from pathlib import Path

import pytest

from dlaunch.launcher.config.job import JobConfig, StoreChoice
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.control import display
from dlaunch.launcher.control.lookup import answers_to
from dlaunch.launcher.events import JobEnded, Sampled, Stalled
from dlaunch.launcher.failure.outcome import Failure, Outcome
from dlaunch.launcher.failure.views import NodeView, RankView
from dlaunch.launcher.record import archive, retention
from dlaunch.launcher.record.entry import Entry, Process
from dlaunch.launcher.record.recorder import NODE_BYTES, RUN_BYTES, Recorder
from dlaunch.launcher.rendezvous.messages import Node, RendezvousConfig
from support.jobs import eventually, run

ELSEWHERE = Process(1, "1", "far/boot/1", "far/boot/2")


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return Path(archive.location())


def recorder(url="tcp://node0:1", nodes=1):
    program = Program("script", "train.py", [])
    config = JobConfig(
        program, "j", rendezvous=RendezvousConfig(nodes, nodes), store=StoreChoice(url, "hunter2")
    )
    return Recorder.of_node(config, Node("n0", "node0", 1))


def finish(writer, cause=None):
    writer(JobEnded("j", Outcome(cause)))
    writer.close()


def put(root, job_id, node="n", *, age=0.0, elapsed=1.0, running=False, **fields):
    """An entry that another host wrote `age` seconds ago."""
    fields = {"store": "tcp://far:1", "exit_code": None if running else 0, **fields}
    entry = Entry(job_id, "train.py", ELSEWHERE, NodeView(node, "far", 0, "running"), 10.0, elapsed, **fields)
    folder = Path(archive.make_folder(str(root), job_id))
    (folder / f"{node}.json").write_bytes(entry.encode(1 << 20))
    if running:
        (folder / f"{node}.secret").write_text(json.dumps({"url": entry.store, "token": "t"}))
    for path in (folder / f"{node}.json", folder):
        os.utime(path, (time.time() - age,) * 2)
    return folder


def test_a_record_is_private_and_its_secrets_go_with_the_job(root):
    writer = recorder("redis://:hunter2@node0:6379")
    eventually((root / "j/n0.secret").exists)
    assert "hunter2" not in (root / "j/n0.json").read_text()
    for path in (root.parent, root, root / "j", root / "j/n0.json", root / "j/n0.secret"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    finish(writer)
    eventually(lambda: os.listdir(root / "j") == ["n0.json"])
    assert writer.hint == "dlaunch status j"


@pytest.mark.parametrize("nodes", [1, 1000])
def test_a_record_is_capped_and_keeps_the_newest_of_everything(root, nodes):
    writer = recorder(nodes=nodes)
    ranks = [RankView(rank, "node0", rank, "running") for rank in range(8)]
    output = {str(rank): ["\N{SNOWMAN}" * 10_000] * 500 + ["the end"] for rank in range(8)}
    writer(Sampled(NodeView("n0", "node0", 0, "running", ranks), output))
    for number in range(100):
        writer(Stalled(f"note {number} " + "x" * 50_000))
    finish(writer, Failure("exit", "the verdict", 1))
    eventually(lambda: any(found.last.entry.verdict for found in archive.read_runs(root / "j")))
    entry = archive.read_runs(root / "j")[0].last.entry
    assert (root / "j/n0.json").stat().st_size <= min(NODE_BYTES, RUN_BYTES // nodes)
    assert entry.verdict == "job j failed: the verdict"
    assert entry.notes[-1].text.startswith("note 99")
    assert [lines[-1] for lines in entry.output.values()] == ["the end"] * 8


def test_a_stuck_home_holds_up_no_call(root, monkeypatch):
    release = threading.Event()

    def stuck():
        release.wait()
        raise OSError("stale file handle")

    monkeypatch.setattr(archive, "location", stuck)
    writer = recorder()
    writer(Stalled("a stall"))
    finish(writer)
    assert writer.hint == ""
    release.set()
    assert writer._finished.wait(30)


@pytest.mark.parametrize("home", ["absent", "file"])
def test_a_job_runs_without_a_usable_home(tmp_path, home):
    (tmp_path / "file").touch()
    env = {"HOME": str(tmp_path / home)}
    job = run("--nproc", 1, "--no-python", "sh", "-c", "exit 3", expect=3, env=env)
    assert "dlaunch status" not in job.stderr and "Traceback" not in job.stderr
    assert "no job of yours" in run("status", env=env).stdout
    assert os.listdir(tmp_path) == ["file"]


def test_damaged_and_future_files_are_passed_over(root):
    folder = put(root, "j", "good")
    put(root, "j", "future", version=2)
    for number, content in enumerate([b"", b"\xff{", b"[]", b'{"job_id": 3}', b"{}"]):
        (folder / f"{number}.json").write_bytes(content)
    assert [[node.entry.view.id for node in found.nodes] for found in archive.read_runs(folder)] == [["good"]]


def test_nodes_are_one_run_if_their_lives_overlap_at_one_store(root):
    put(root, "j", "a", age=500, elapsed=100)
    put(root, "j", "b", age=300, elapsed=290)
    put(root, "j", "spare", age=301, elapsed=50)
    put(root, "j", "other-store", age=300, elapsed=200, store="tcp://else:1")
    folder = put(root, "j", "requeued", age=100, elapsed=190)
    runs = [{node.entry.view.id for node in found.nodes} for found in archive.read_runs(folder)]
    assert runs == [{"a", "b", "spare"}, {"other-store"}, {"requeued"}]


def test_the_oldest_jobs_go_but_no_running_one_and_a_large_job_counts_once(root):
    put(root, "running", age=3000, running=True)
    (root / "detached/n.output/n").mkdir(parents=True)
    put(root, "detached", age=2000)
    for number in range(retention.JOBS_KEPT + 4):
        put(root, f"job{number}", age=1000 - number)
    for node in range(1000):
        put(root, "large", f"n{node}", elapsed=500)
    retention.sweep(str(root), time.time())
    kept = {f"job{number}" for number in range(5, retention.JOBS_KEPT + 4)}
    assert set(archive.job_ids(root)) == {"running", "large", *kept}
    assert len(os.listdir(root / "large")) == 1000


def test_only_the_oldest_runs_of_one_id_go(root):
    for number in range(retention.RUNS_KEPT + 3):
        folder = put(root, "default", f"{number}", age=1000 - 10 * number)
        (folder / f"{number}.output/node").mkdir(parents=True)
        (folder / f"{number}.output/node/0").touch()
    retention.sweep(str(root), time.time())
    kept = range(3, retention.RUNS_KEPT + 3)
    assert set(os.listdir(folder)) == {
        f"{number}.{suffix}" for number in kept for suffix in ("json", "output")
    }


def test_a_recent_failure_outlasts_the_rest_of_its_sweep(root):
    for name, age in (("recent", 86400), ("old", 2 * retention.FAILURES_KEPT_FOR)):
        put(root, name, age=age, exit_code=1)
        put(root, "one-id", name, age=age, exit_code=1)
    for number in range(retention.JOBS_KEPT + 1):
        put(root, f"job{number}", age=5000 - number)
        put(root, "one-id", f"{number}", age=2000 - 10 * number)
    retention.sweep(str(root), time.time())
    assert {"recent", "old", "job0"} & set(archive.job_ids(root)) == {"recent"}
    assert {"recent.json", "old.json", "0.json"} & set(os.listdir(root / "one-id")) == {"recent.json"}


def test_the_secret_of_a_job_that_fell_silent_long_ago_is_cleared(root):
    killed = put(root, "killed", age=2 * retention.ABANDONED_AFTER, running=True)
    alive = put(root, "alive", running=True)
    retention.sweep(str(root), time.time())
    assert os.listdir(killed) == ["n.json"]
    assert (alive / "n.secret").exists()


def test_one_sweep_serves_all_agents_that_start_together(root, monkeypatch):
    put(root, "j")
    sweeps = []
    monkeypatch.setattr(retention, "sweep", lambda _, now: sweeps.append(now))
    for now in (6000, 6001, 6002, 6100):
        retention.sweep_in_turn(str(root), now)
    assert sweeps == [6000, 6100]


def test_a_pid_counts_only_in_its_own_namespace_and_lifetime():
    ours = Process.current()
    assert ours.is_alive() is True
    assert dataclasses.replace(ours, started="1").is_alive() is False
    assert dataclasses.replace(ours, pid_space="far/boot/1").is_alive() is None


def test_a_slurm_id_matches_its_launches_and_no_other_job():
    assert [name for name in ("12", "12.0", "12.ab", "123", "1") if answers_to(name, "12")] == [
        "12",
        "12.0",
        "12.ab",
    ]


def test_text_from_a_job_cannot_drive_the_terminal():
    assert display.harmless("\x1b[2J\x1b]0;title\x07a\x1bc\x9b\r\udcff\n") == "a?c???\n"
