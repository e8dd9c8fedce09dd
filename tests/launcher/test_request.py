import os

import click
import pytest

from dlaunch.collectives.flags import UNIFIED_COMM
from dlaunch.launcher import codec
from dlaunch.launcher.cli import options
from dlaunch.launcher.config.configure import configure
from dlaunch.launcher.config.output import SILENT
from dlaunch.launcher.config.request import LaunchRequest


def parse(*words):
    return click.Command("dlaunch", params=options.run_options()).make_context("dlaunch", [*words]).params


def test_each_option_is_a_field_with_the_same_default(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    values = parse()
    assert values.keys() - vars(LaunchRequest()).keys() == {"report", "dry_run"}
    assert LaunchRequest.from_options(values) == LaunchRequest()


@pytest.mark.parametrize(
    ("words", "variable", "level"),
    [(["-v"], "", 1), (["-vv"], "0", 2), ([], "true", 1), ([], "yes", 1), ([], "false", 0), ([], "2", 2)],
)
def test_verbosity_is_counted(monkeypatch, words, variable, level):
    monkeypatch.setenv("DLAUNCH_VERBOSE", variable)
    assert parse(*words)["verbose"] == level


def test_a_request_travels_whole_and_shows_no_secret():
    secrets = {"env": ("KEY=hunter2",), "store": "redis://:hunter2@a", "token": "hunter2"}
    request = LaunchRequest(("a.py", "\udcff"), nnodes=(1, 2), output=SILENT, **secrets)
    assert codec.loads(LaunchRequest, codec.dumps(request)) == request
    assert "hunter2" not in repr(request)


@pytest.mark.parametrize("fields", [{"nnodes": [1]}, {"nnodes": [1, "2"]}, {"command": "a.py"}])
def test_a_tuple_of_the_wrong_shape_is_refused(fields):
    with pytest.raises(ValueError):
        codec.build(LaunchRequest, fields)


def test_a_flag_for_the_ranks_is_read_without_changing_our_environment(monkeypatch):
    monkeypatch.setenv(UNIFIED_COMM, "1")
    config = configure(LaunchRequest(("true",), device="cpu", env=(f"{UNIFIED_COMM}=false",)))
    assert (config.unified_comm, os.environ[UNIFIED_COMM]) == (False, "1")
