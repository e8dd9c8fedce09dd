"""A short run of scripts/chaos."""

import sys

import pytest

from support import needs
from support.jobs import ROOT, run

KINDS = "kill_rank freeze_rank cut_link kill_agent cut_from_store isolate_host drop_connections"
PHASES = "starting training rendezvous commit copy restore"


@pytest.mark.timeout(330)
def test_training_comes_through_every_kind_of_fault_on_every_store(tmp_path):
    needs.root()
    for program in ("ip", "nft", "ss", "tc", "redis-server"):
        needs.program(program)
    command = [sys.executable, ROOT / "scripts" / "chaos_run"]
    options = ["--seed", 35, "--faults", 12, "--faults-per-job", 4, "--jobs", 3]
    job = run(*options, command=command, env={"TMPDIR": str(tmp_path)}, timeout=300)
    story, _, summary = job.stdout.partition("passed: seed 35, 12 faults")
    assert story.count("the values are right") == 3
    assert all(word in summary for word in [*KINDS.split(), *PHASES.split()]), summary
