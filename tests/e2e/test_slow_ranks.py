"""Real jobs name their slow ranks, and the timing changes nothing."""

import json
import re
import signal
import sys

import pytest

from support import devices, needs
from support.jobs import Job, run
from support.programs import line_of, program
from support.quotas import control_group
from support.sshd import Logins

pytestmark = pytest.mark.slow

CAUSES = program("slow/causes.py")


def findings(job, count, report):
    """Ends the job once it has that many: their sentences, and the report's entries, by rank."""
    job.expect(" slows the job: ", count, timeout=90)
    job.process.send_signal(signal.SIGTERM)
    job.wait()
    said = re.findall(r"^dlaunch: (rank (\d+) on \S+ slows the job: .*)$", job.stderr, re.MULTILINE)
    entries = {entry["rank"]: entry for entry in json.loads(report.read_text())["slow"]}
    assert sorted(int(rank) for _, rank in said) == sorted(entries), job.stderr
    assert len(said) == count, job.stderr
    return {int(rank): text for text, rank in said}, entries


def test_a_slow_loader_is_followed_into_its_worker(tmp_path):
    needs.package("torch")
    with Job("--nproc", 2, "--report", tmp_path / "end.json", program("slow/loader.py")) as job:
        said, entries = findings(job, 1, tmp_path / "end.json")
    where = f"decode (loader.py:{line_of('slow/loader.py', 'RANK == 1')})"
    assert f"waiting for data, while a DataLoader worker is in {where}" in said[1]
    assert (entries[1]["where"], entries[1]["cause"]) == (where, "data")
    assert entries[1]["excess"] > 1


def test_the_collector_and_a_cpu_quota_are_told_apart(tmp_path):
    with control_group(cpus=0.03) as group:
        causes = "none", "collector", "none", group, "none"
        with Job("--nproc", 5, "--report", tmp_path / "end.json", CAUSES, "dlaunch", *causes) as job:
            said, entries = findings(job, 2, tmp_path / "end.json")
    assert {rank: entry["cause"] for rank, entry in entries.items()} == {1: "gc", 3: "cpu"}
    assert said[1].endswith("Python's garbage collector")
    assert said[3].endswith("throttled by a CPU quota")


def test_a_function_on_another_host_is_named_once_over_ssh(make_cluster, tmp_path):
    cluster = make_cluster(2)
    logins = cluster.enter_context(Logins(cluster))
    options = "--hosts", "node0:1,node1:1", "--report", "end.json"
    job = cluster.launch(cluster.infra, *options, CAUSES, "mpi4py", "none", "function", env=logins.env)
    said, entries = findings(job, 1, tmp_path / "end.json")
    where = f"augment (causes.py:{line_of('slow/causes.py', 'for _ in range(4)')})"  # and not its helper
    assert re.fullmatch(
        rf"rank 1 on node1 slows the job: it works .*; the extra time goes to {re.escape(where)}", said[1]
    )
    assert (entries[1]["host"], entries[1]["where"], entries[1]["cause"]) == ("node1", where, "function")


def test_on_gpus_the_figure_is_the_hosts_and_the_driver_tells_of_throttling(tmp_path, no_device_settings):
    env = devices.nvidia(3, sources=(program("slow/clocks_nvml.c"),))
    with Job("--nproc", 3, "--report", tmp_path / "end.json", program("slow/device.py"), env=env) as job:
        said, entries = findings(job, 2, tmp_path / "end.json")
    assert said[1].endswith("its GPU is throttled by heat, to 50% of a usual rank's clock")
    assert (entries[1]["cause"], entries[1]["excess"]) == ("gpu", 1.0)
    assert "a step on the host" in said[2]
    assert entries[2]["where"].startswith("prepare (device.py:")


@pytest.mark.parametrize("library", ["torch", "paddle"])
def test_waiting_is_no_work_and_timing_it_changes_nothing(library):
    needs.package(library)
    job = run("--nproc", 2, "--no-python", sys.executable, program("slow/split.py"), library)
    told = map(json.loads, re.findall(r'\{"rank".*', job.stdout))
    usual, slow = sorted(told, key=lambda one: one["rank"])
    for kind, own in slow["splits"].items():
        other, part = usual["splits"][kind], "loading" if kind == "loader" else "code"
        assert own[part] - other[part] > 25_000, (kind, own, other)  # of the 40 ms that it sleeps
        assert other["waiting"] > own["waiting"], (kind, own, other)
    assert len(slow["splits"]) >= 3
    for rank in (usual, slow):
        if sys.version_info < (3, 11) and library == "torch":  # where a frame cannot leave a traceback
            del rank["before"]["tracebacks"], rank["after"]["tracebacks"]
        assert rank["after"] == rank["before"]


@pytest.mark.parametrize(("library", "call"), [("torch", "handle.wait()"), ("mpi4py", "WORLD.Barrier()")])
def test_a_stall_and_a_failure_in_timed_calls_are_blamed_as_before(library, call, tmp_path):
    needs.package(library)
    options = "--nproc", 2, "--stall-timeout", 1, "--max-restarts", 1, "--report", tmp_path / "end.json"
    # Ranks that each import torch can be further apart than that timeout, which is a stall too.
    preload = ["--preload", "torch.distributed,dlaunch.state"] * (library == "torch")
    job = run(*options, *preload, program("slow/failing.py"), library, expect=1)
    assert re.search(
        r"attempt 1 failed: .*rank 1 on \S+ is running, .*; rank 0 waits in [Bb]arrier", job.stderr
    )
    assert f'failing.py", line {line_of("slow/failing.py", call)}' in job.stderr
    assert json.loads((tmp_path / "end.json").read_text())["cause"]["rank"] == 1
    assert "timed_calls.py" not in job.output
