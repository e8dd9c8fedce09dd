"""A damaged record is passed over, and harms no command and no other job."""

import json
import os

import pytest
from click.testing import CliRunner

from dlaunch.launcher.cli import job_commands
from dlaunch.launcher.events import Stalled
from dlaunch.launcher.record import archive, retention
from support.jobs import eventually

from .test_record import finish, put, recorder, root  # noqa: F401

pytestmark = pytest.mark.usefixtures("root")
COMMANDS = ("status", "stacks", "stop", "restart")
ODD_VALUES = ["null", "[]", "{}", '{"x":["y"]}', "true", "-1", "NaN", "1e999", "9" * 400, '"\\ud800\\u0000"']


def huge(path):
    path.touch()
    os.truncate(path, 1 << 40)


DAMAGES = {
    "brackets": lambda path: path.write_text("[" * 100_000),
    "deep field": lambda path: path.write_text('{"job_id":' + "[" * 900 + "]" * 900 + "}"),
    "bytes": lambda path: path.write_bytes(b"\xff\xfe\x80" * 9),
    "empty": lambda path: path.touch(),
    "huge": huge,
    "fifo": os.mkfifo,
    "folder": os.mkdir,
    "device": lambda path: path.symlink_to("/dev/zero"),
    "loop": lambda path: path.symlink_to(path),
}


def invoke(name, *words):
    """Any exception but the exit is the test's failure."""
    command = getattr(job_commands, f"{name}_command")()
    return CliRunner().invoke(command, words, catch_exceptions=False).output


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_other_jobs_are_shown_and_the_damaged_one_is_named(damage):
    jobs = archive.location()
    bad = put(jobs, "bad") / "n.json"
    bad.unlink()
    for path in (bad, put(jobs, "good") / "other.json", bad.parents[1] / ".clock", bad.parents[1] / "stray"):
        damage(path)
    assert [job["job_id"] for job in json.loads(invoke("status", "--json"))["others"]] == ["good"]
    assert [job["job_id"] for job in json.loads(invoke("list", "--json"))["jobs"]] == ["good"]
    for name in COMMANDS:
        assert "no job of yours is running" in invoke(name)
        assert "job good succeeded" in invoke(name, "good")
        assert f"damaged, or from a later release: {bad}" in invoke(name, "bad")


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_new_job_keeps_its_record_beside_damaged_ones(damage):
    folder = put(archive.location(), "j", "old", age=9999)
    damage(folder / "bad.json")
    damage(folder / "bad.secret")
    finish(recorder())
    eventually(lambda: "job j succeeded" in invoke("status", "j") and not (folder / "n0.secret").exists())
    retention.sweep(archive.location(), archive.clock(archive.location()))
    assert len(archive.read_runs(str(folder))) == 2


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def test_no_odd_value_in_any_field_breaks_status():
    file = put(archive.location(), "j", output={"0": ["line"]}) / "n.json"
    whole = json.loads(file.read_text())
    rank = {"rank": 0, "host": "far", "pid": 1, "state": "running", "memory": 1, "collectives": 1, "idle": 1}
    whole["view"]["ranks"], whole["notes"] = [rank], [{"elapsed": 1, "text": "a note"}]
    put(archive.location(), "good")
    for *parents, last in filter(None, paths(whole)):
        part = copy = json.loads(json.dumps(whole))
        for key in parents:
            part = part[key]
        part[last] = "ODD"
        for odd in ODD_VALUES:
            file.write_text(json.dumps(copy).replace('"ODD"', odd))
            if archive.read_runs(str(file.parent)):
                assert invoke("status", "j") and invoke("list")
                json.loads(invoke("status", "--json"), parse_constant=pytest.fail)


@pytest.mark.parametrize("text", ["[" * 100_000, '{"url": "no address:", "token": ""}'], ids=["deep", "url"])
def test_a_running_job_mends_its_secret(text):
    far = put(archive.location(), "far", running=True) / "n.secret"
    far.write_text(text)
    assert "missing or damaged" in invoke("stop", "far")
    writer, secret = recorder(), far.parents[1] / "j/n0.secret"
    eventually(secret.exists)
    secret.write_text(text)
    writer(Stalled("makes it write"))
    eventually(lambda: "hunter2" in secret.read_text())
    finish(writer)
