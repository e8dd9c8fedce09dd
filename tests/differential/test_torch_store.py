"""The gateway answers torch's client as torch's own server does."""

from support import needs
from support.jobs import DLAUNCH, Job
from support.tools import TORCHRUN, same_results, script


def test_every_operation_on_tcp_and_on_redis_across_nodes(redis):
    needs.package("torch")
    path = script("torch_store.py")
    expected = same_results(TORCHRUN, ["--standalone", "--nproc_per_node=3", path])
    assert expected.count("without rank 0 2.0") == 2
    assert expected.count("appended 90") == 3

    shared = ("--nnodes", 2, "--store", redis.url, "--job-id", "torch", "--node-rank")
    with (
        Job(*shared, 0, "--nproc", 1, path, command=DLAUNCH) as first,
        Job(*shared, 1, "--nproc", 2, "sh", "-c", f'"$0" {path}', DLAUNCH[0]) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    lines = (first.stdout + second.stdout).splitlines()
    assert sorted(line.partition("result: ")[2] for line in lines if "result: " in line) == expected
