"""`--report` never holds an earlier run's success."""

import json

import pytest

from support import needs
from support.jobs import Job, run

EARLIER = json.dumps({"version": 1, "job_id": "old", "ok": True})


@pytest.fixture
def report(tmp_path):
    (tmp_path / "r.json").write_text(EARLIER)
    return tmp_path / "r.json"


def in_own_mounts(before, after):
    needs.root()
    return ["unshare", "-m", "sh", "-c", f'{before}; "$@"; status=$?; {after}; exit $status', "sh"]


def test_a_full_disk_leaves_no_report_and_is_said(tmp_path, report):
    (disk := tmp_path / "disk").mkdir()
    wrap = in_own_mounts(f"mount -t tmpfs -o size=16k none {disk}; cp {report} {disk}", f"ls {disk}")
    job = run("--nproc", 1, "--report", disk / "r.json", "cp", "/dev/zero", disk, wrap=wrap, expect=1)
    assert job.stdout.split() == ["zero"]
    assert f"cannot write the report {disk}/r.json: No space left on device" in job.stderr


def test_a_killed_launcher_leaves_no_report(report):
    with Job("--nproc", 1, "--report", report, "sh", "-c", "echo up; exec sleep 600") as job:
        job.expect("up\n")
    assert not report.exists()


@pytest.mark.parametrize("words", [["--nproc", "many", "true"], ["--no-such-option", "true"], ["absent.py"]])
def test_a_launch_that_is_refused_leaves_no_success(report, words):
    run("--report", report, *words, expect=2)
    assert not report.exists() or json.loads(report.read_text())["ok"] is False


def test_only_a_launch_removes_a_report_and_nothing_else(report):
    run("--report", report, "--dry-run", "true")
    assert report.read_text() == EARLIER
    report.write_text("print('a script, named by mistake')")
    run("--report", report, "--nproc", "many", expect=2)
    assert report.exists()


def test_a_file_that_is_mounted_is_written_in_place(tmp_path, report):
    (inside := tmp_path / "inside.json").touch()
    wrap = in_own_mounts(f"mount --bind {report} {inside}", "true")
    run("--nproc", 1, "--report", inside, "false", wrap=wrap, expect=1)
    assert json.loads(report.read_text())["ok"] is False
