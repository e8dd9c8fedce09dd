"""Scripts that expect their local rank as an argument, or other things of their former launcher."""

import pytest

from dlaunch.launcher.config.configure import configure
from dlaunch.launcher.config.request import LaunchRequest
from support.jobs import run, write_script

DECLARES = (
    "import argparse\np = argparse.ArgumentParser()\np.add_argument('--local_rank', type=int, default=-1)\n"
)
USES = "args = p.parse_args()\nprint('local rank', args.local_rank)\n"


def test_the_line_names_the_option_that_passes_it(tmp_path):
    script = write_script(tmp_path, f"import numpy\n{DECLARES}{USES}")
    assert run("--nproc_per_node=2", script).stderr.count("add --pass-local-rank before the script") == 1
    for preload, start in (("auto", "preloaded numpy"), ("none", "fresh")):
        job = run("--nproc_per_node=2", "--pass-local-rank", "-v", "--preload", preload, script)
        assert sorted(job.stdout.splitlines()) == ["local rank 0", "local rank 1"]
        assert start in job.stderr and "expects" not in job.stderr


def test_a_program_gets_it_too_and_the_dry_run_shows_it():
    line = ["--num_gpus", 2, "--no_python", "echo", "x"]
    assert sorted(run(*line).stdout.splitlines()) == ["--local_rank=0 x", "--local_rank=1 x"]
    assert "echo --local_rank=1 x" in run("--dry-run", *line).stdout


def hints(folder, source, *arguments, **options):
    script = str(write_script(folder, source))
    return "\n".join(configure(LaunchRequest((script, *arguments), device="cpu", **options)).hints)


SCRIPTS = {
    "plainly": (DECLARES + USES, True),
    "with a comment": (f"# not LOCAL_RANK\n{DECLARES}{USES}", True),
    "to set the variable": (f"{DECLARES}{USES}os.environ['LOCAL_RANK'] = str(args.local_rank)", True),
    "to keep it": (f"{DECLARES}{USES}self.local_rank = args.local_rank", True),
    "by another name": ("p.add_argument('--local-rank', dest='gpu')\nuse(p.parse_args().gpu)", True),
    "as required": ("p.add_argument('--local-rank', required=True)", True),
    "through click": ("@click.option('--local-rank')\ndef main(local_rank): use(local_rank)", True),
    "through a module": (f"from options import p\n{USES}", True),
    "never using it": (DECLARES, False),
    "reading the variable": (f"{DECLARES}{USES}os.getenv('LOCAL_RANK')", False),
    "reading Slurm's": (f"{DECLARES}{USES}os.environ['SLURM_LOCALID']", False),
    "computing it": (f"{DECLARES}{USES}args.local_rank = rank % 8", False),
    "leaving it to a module": (f"from tools import (start, stop)\n{DECLARES}{USES}", False),
    "to pass it on": ("run(['child', '--local_rank', str(args.local_rank)])", False),
    "in a comment": ("# p.add_argument('--local_rank')\nlocal_rank = 0", False),
    "that cannot be parsed": (f"{DECLARES}{USES}(", False),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_a_script_that_plainly_expects_it_gets_the_line(tmp_path, name):
    source, expects = SCRIPTS[name]
    write_script(tmp_path, DECLARES, "options.py")
    (tmp_path / "tools").mkdir()
    write_script(tmp_path, "gpu = os.environ['LOCAL_RANK']", "tools/start.py")
    assert ("--pass-local-rank" in hints(tmp_path, source)) == expects
    assert not hints(tmp_path, source, "--local_rank=0") + hints(tmp_path, source, local_rank_flag="")


def test_files_that_only_the_former_launcher_reads_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    nodes = {"nnodes": (2, 2), "store": "tcp://localhost:1", "no_auth": True}
    assert not hints(tmp_path, "import accelerate, deepspeed", **nodes)
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").touch()
    (tmp_path / ".deepspeed_env").touch()
    assert "add --config_file" in hints(tmp_path, "from accelerate import Accelerator")
    assert ".deepspeed_env is read only beside" in hints(tmp_path, "import os, deepspeed as ds", **nodes)
    assert not hints(tmp_path, "import torch", **nodes) + hints(tmp_path, "import accelerate", nproc=2)
