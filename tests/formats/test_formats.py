"""What users stored with a release opens in every later one, and what they parsed is still there.

Each sample is in the form of its format's first release. Never rewrite one: a new version gets a new sample.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from dlaunch.store import connect
from support.jobs import Job, run, write_script

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/dlaunch/jobs"


def fields(value, path=""):
    """The place and JSON type of everything but null, which stands for any type."""
    if isinstance(value, dict):
        return {field for key, each in value.items() for field in fields(each, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "array"), *(field for each in value for field in fields(each, f"{path}[]"))}
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    return set() if value is None else {(path, kinds[type(value)])}


def assert_keeps(sample, text):
    old, new = json.loads((SAMPLES / sample).read_text()), json.loads(text)
    assert new["version"] == old["version"]
    assert not fields(old) - fields(new)


def test_a_report_status_and_list_keep_every_field(tmp_path):
    script = write_script(
        tmp_path,
        """
        import time, dlaunch
        comm = dlaunch.init()
        for _ in dlaunch.State({}).steps(5):
            print("a line")
            comm.barrier()
        comm.barrier()
        time.sleep(60) if comm.rank == 0 else 1 / 0
        """,
    )
    run("--nproc", 2, "--job-id", "j", "--report", report := tmp_path / "report.json", script, expect=1)
    assert_keeps("report-1.json", report.read_text())
    assert_keeps("status-1.json", run("status", "j", "--json").stdout)
    assert_keeps("list-1.json", run("list", "--json").stdout)


@pytest.mark.slow
def test_a_health_check_keeps_every_field():
    # A wrong setting, so that some check has a fix.
    options = ("--hosts", "localhost,localhost", "--env", "GLOO_SOCKET_IFNAME=absent0")
    with Job("health-check", *options, "--json") as check:
        check.wait(90)
    assert_keeps("health-check-1.json", check.stdout)


def test_a_token_file_still_admits_its_holders(tmp_path):
    (token := tmp_path / "dlaunch/token").parent.mkdir()
    shutil.copy(SAMPLES / "token-1", token)
    token.chmod(0o600)
    with Job("store", "serve", "--listen", "127.0.0.1:0", env={"XDG_CONFIG_HOME": str(tmp_path)}) as server:
        server.expect("\n")
        with connect(server.stdout.strip(), token="0123456789abcdef" * 4) as store:
            assert store.add("admitted") == 1


def test_a_record_opens(records):
    shutil.copytree(SAMPLES / "record-1", records)
    job = json.loads(run("status", "3fa2c1", "--json").stdout)["job"]
    assert (job["state"], job["exit_code"], job["attempts"]) == ("ended", 1, 2)
    assert [(rank["pid"], rank["status"], rank["memory"]) for rank in job["ranks"]] == [
        (4200, -15, 1 << 30),
        (4201, 1, 1 << 30),
    ]
    shown = run("status", "3fa2c1").stdout
    for text in ("[0] step 41", "no collective has advanced", "rank 1 on node0 raised ValueError"):
        assert text in shown
    assert re.search(r"^3fa2c1 .* failed .* train.py .* raised ValueError", run("list").stdout, re.MULTILINE)
    logs = run("logs", "3fa2c1")
    assert "[0] step 41" in logs.stdout and "only the last lines" in logs.stderr


def test_a_detached_jobs_output_and_steps_open(records):
    shutil.copytree(SAMPLES / "detached-1", records)
    logs = run("logs", "night")
    assert sorted(logs.stdout.splitlines()) == ["[0] on stdout", "[1] on stdout"]
    assert "[0] on stderr" in logs.stderr and "job night ran 5 steps, 53.8 steps/s" in logs.stderr
    [job] = json.loads(run("list", "--json").stdout)["jobs"]
    assert (job["steps"], job["command"]) == (5, "dlaunch --detach --nproc 2 --job-id night train.py")
