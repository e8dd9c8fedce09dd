"""Ranks reach the store through their agents."""

import contextlib

import pytest

from dlaunch.store.serve import serve
from support.jobs import Job
from support.programs import program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["tcp", "redis"])
def test_no_rank_talks_to_the_store_and_a_barrier_still_names_who_is_missing(kind, request):
    with contextlib.ExitStack() as stack:
        if kind == "redis":
            port = request.getfixturevalue("redis").port
            options = ["--store", request.getfixturevalue("redis").url]
        else:
            port = stack.enter_context(contextlib.closing(serve(""))).port
            options = ["--store", f"tcp://127.0.0.1:{port}", "--no-auth"]
        options += ["--job-id", "j", "--nnodes", 2, program("store/through_relay.py"), port]
        nodes = [
            stack.enter_context(Job("--node-rank", place, "--nproc", nproc, *options))
            for place, nproc in enumerate((1, 3))
        ]
        assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    output = "".join(node.stdout for node in nodes)
    assert (output.count("missing [2]"), output.count("direct False")) == (3, 4), output
