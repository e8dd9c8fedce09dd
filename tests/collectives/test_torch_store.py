import sys

from support import needs
from support.jobs import ROOT, run
from support.redis import RedisServer

PROGRAM = ROOT / "tests/collectives/programs/torch_store.py"


def test_it_answers_as_torchs_store_does_and_ddp_boots_from_redis(tmp_path):
    needs.package("torch")
    with RedisServer(tmp_path, options=["--slowlog-log-slower-than", 0, "--slowlog-max-len", 10**5]) as redis:
        job = run("--nproc", 2, "--store", redis.url, "--job-id", "torch", PROGRAM)
        assert "/torch/values/0//" in str(redis.call("SLOWLOG", "GET", -1))
        assert redis.keys_without_expiry() == []
    assert job.stdout.count("gradient 0.5") == 2


def test_torch_is_imported_only_with_dlaunch_torch():
    source = "import sys; sys.modules['torch'] = None; from dlaunch import *; init(); import dlaunch.torch"
    assert "dlaunch.torch needs torch" in run("-c", source, command=[sys.executable], expect=1).stderr
