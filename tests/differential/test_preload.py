"""A forked rank observes what one of torchrun's does."""

from support import needs
from support.jobs import run
from support.tools import TORCHRUN, results, script


def test_a_forked_rank_cannot_tell(tmp_path):
    needs.package("torch")
    line = ["--standalone", "--nproc_per_node=2", script("observe.py"), "--lr", "a b"]
    job = run(*line, cwd=tmp_path)
    assert "preloaded numpy, torch" in job.stderr
    ours = {each.partition("result: ")[2] for each in job.stdout.splitlines()}
    assert not sorted(ours ^ set(results(TORCHRUN, line, cwd=tmp_path)))
