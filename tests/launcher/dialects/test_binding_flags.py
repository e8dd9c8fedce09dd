"""What other launchers' flags for binding come to."""

import click
import pytest

from dlaunch.launcher.cli import run, run_command

# The mode, the cores for each rank, and a part of what the user is told.
LINES = {
    "--numa-binding node": ("numa", 0, ""),
    "--numa_binding=exclusive": ("cores", 0, ""),
    "--numa-binding socket": ("numa", 0, "is taken as --bind numa"),
    "--numa-binding core-complex": ("cores", 0, "is taken as --bind cores"),
    "--numa-binding near": ("none", 0, "'near' is none of node,"),
    "-n 2 --bind-to core:overload-allowed": ("cores", 0, ""),
    "-n 2 --bind-to NUMA": ("numa", 0, ""),
    "-n 2 --bind-to core --bind-to none": ("none", 0, "is not needed"),
    "-n 2 -bind-to socket": ("numa", 0, "is taken as --bind numa"),
    "-n 2 -bind-to core:3": ("cores", 3, ""),
    "-n 2 -bind-to numa:2": ("numa", 0, "the last part of -bind-to numa:2"),
    "-n 2 -bind-to user:0,1": ("none", 0, "-bind-to user:0,1 is not supported"),
    "-n 2 --map-by slot:PE=4": ("cores", 4, ""),
    "--map-by ppr:2:node:pe=4 --bind-to core": ("cores", 4, ""),
    "-n 2 --map-by slot:PE=4 --bind-to none": ("none", 0, "--map-by PE=4 is not supported"),
    "-n 2 --map-by slot:PE=x": ("none", 0, "the last part of --map-by slot:PE=x"),
    "-n 2 --cpus-per-proc 2": ("cores", 2, ""),
    "-n 2 --cpu-set 0-3": ("none", 0, "taskset"),
    "--bind_cores_to_rank": ("cores", 0, ""),
    "--bind_core_list 0-3": ("none", 0, "is not needed"),
    "--bind_cores_to_rank --bind_core_list all": ("cores", 0, "list CPUs as in"),
}


@pytest.fixture
def translated(monkeypatch):
    monkeypatch.setattr(run, "run", lambda request, report: request)
    return lambda line: run_command(words := [*line.split(), "x.py"]).main(words, standalone_mode=False)


@pytest.mark.parametrize("line", LINES)
def test_a_flag_binds_or_says_why_not(translated, line, capsys):
    request, (mode, cores, note) = translated(line), LINES[line]
    said = capsys.readouterr().err
    assert (request.bind, request.cores_per_rank) == (mode, cores)
    assert note in said and bool(note) == bool(said)


def test_deepspeeds_list_limits_the_cpus(translated):
    assert translated("--bind_cores_to_rank --bind_core_list 1,3-5").only_cpus == (1, 3, 4, 5)


def test_a_flag_outranks_our_variable_which_outranks_torchruns(translated, monkeypatch):
    monkeypatch.setenv("PET_NUMA_BINDING", "node")
    assert translated("").bind == "numa"
    monkeypatch.setenv("DLAUNCH_BIND", "cores")
    assert [translated(line).bind for line in ("", "-n 2 --bind-to none")] == ["cores", "none"]
    with pytest.raises(click.UsageError, match="contradicts --bind"):
        translated("--bind numa --bind-to core")
