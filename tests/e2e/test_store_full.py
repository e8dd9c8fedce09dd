"""Ranks that fill the store."""

import json
import re
import subprocess

import psutil
import pytest

from support.jobs import Job, run, write_script
from support.programs import program

pytestmark = pytest.mark.slow


@pytest.fixture(params=["served", "redis"])
def small_store(request):
    """The URL of a store with room for a few MiB."""
    if request.param == "redis":
        redis = request.getfixturevalue("redis")
        redis.call("CONFIG", "SET", "maxmemory", "6mb")
        yield redis.url
        return
    with Job("store", "serve", "--listen", "127.0.0.1:0", "--memory-limit", "4M") as server:
        server.expect("\n")
        yield server.stdout.strip()


def test_a_job_that_fills_the_store_still_restarts_answers_and_stops(small_store, tmp_path):
    options = ("--store", small_store, "--job-id", "j", "--nproc", 1, "--max-restarts", 1)
    with Job(*options, program("store/fill.py"), 100_000, cwd=tmp_path) as job:
        job.expect("is full")
        (tmp_path / "fail-0").touch()
        job.expect("is full", 2)
        assert "attempt 1 failed: rank 0" in job.stderr
        assert min(map(int, re.findall(r"stored (\d+)", job.stdout))) > 2 << 20
        status = json.loads(run("status", "j", "--json").stdout)["job"]
        assert [node["answered"] for node in status["nodes"]] == [True], status
        run("stop", "j")
        assert job.wait() == 143, job.output


def test_the_agents_memory_stays_level_across_attempts(tmp_path):
    source = """
        import sys, dlaunch
        dlaunch.init().store.set("blob", bytes(60 << 20))
        print("stored")
        sys.exit(int(sys.stdin.readline()))
    """
    sizes = []
    with Job("--nproc", 1, "--max-restarts", 2, write_script(tmp_path, source), stdin=subprocess.PIPE) as job:
        for attempt, status in enumerate([b"1\n", b"1\n", b"0\n"]):
            job.expect("stored", attempt + 1)
            sizes.append(psutil.Process(job.process.pid).memory_info().rss)
            job.process.stdin.write(status)
            job.process.stdin.flush()
        assert job.wait() == 0
    assert max(sizes) - sizes[0] < 50 << 20, sizes


def test_torchs_client_is_kept_to_its_own_keys_and_to_the_ranks_limit(small_store):
    job = run("--store", small_store, "--job-id", "j", "--nproc", 2, program("torch_store/without_torch.py"))
    assert 10 < int(re.search(r"stored (\d+)", job.stdout)[1]) < 63
    refusals = re.findall(r"torch's store refused a request, and closed that connection: (.*)", job.stderr)
    for refusal, words in zip(refusals, ["not an integer", "99 is not the code", "is full"], strict=True):
        assert words in refusal
