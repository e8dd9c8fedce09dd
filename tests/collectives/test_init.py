import sys
from pathlib import Path

import pytest

import dlaunch
from support.jobs import run, write_script

PROGRAMS = Path(__file__).parent / "programs"

FLAG = "FLAGS_dynamic_static_unified_comm"


def python(source, **options):
    return run("-c", source, command=[sys.executable], **options)


def test_importing_dlaunch_imports_nothing_else():
    job = python("import sys; old = set(sys.modules); import dlaunch; print(set(sys.modules) - old)")
    assert job.stdout == "{'dlaunch'}\n"


def test_every_public_name_loads_and_others_do_not():
    assert [getattr(dlaunch, name).__name__.split(".")[-1] for name in dlaunch.__all__] == dlaunch.__all__
    assert dlaunch.__version__[0].isdigit()
    assert not hasattr(dlaunch, "int")


def test_the_agent_can_read_flags_without_numpy():
    assert python("import sys, dlaunch.collectives.flags; print('numpy' in sys.modules)").stdout == "False\n"


def test_the_preloaded_module_reads_no_variable_and_opens_nothing():
    source = PROGRAMS / "import_world.py"
    assert python(source.read_text()).stdout == "[] set()\n"


@pytest.mark.parametrize("name", ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PADDLE_TRAINERS_NUM"])
def test_another_launchers_rank_is_never_a_world_of_one(name):
    assert f"{name}=4" in python("import dlaunch; dlaunch.init()", env={name: "4"}, expect=1).stderr


@pytest.mark.parametrize("flag", ["1", "0"])
@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_calls_init_is_named(flag, absent):
    script = PROGRAMS / "absent_rank.py"
    output = run("--nproc", 2, script, absent, env={FLAG: flag}).stdout
    assert f"[{absent}] the group of ranks 0, 1 did not form" in output
    assert ("Endpoints not ready" in output) == ((flag, absent) == ("0", 1))


def test_a_missing_mpi_library_names_the_remedy(tmp_path):
    script = write_script(tmp_path, "import dlaunch; dlaunch.init()")
    job = run("--nproc", 2, script, env={"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}, expect=1)
    assert "pip install mpi4py mpich" in job.stderr


def test_an_mpi_that_sees_another_world_is_refused():
    script = PROGRAMS / "without_pmi.py"
    assert "takes it for rank 0 of 1" in run("--nproc", 2, script, expect=1).stderr


def test_exit_actions_run_once_and_by_stage_though_one_fails():
    job = run(PROGRAMS / "exit_stages.py", command=[sys.executable])
    assert job.stdout.split() == ["work", "mpi", "pmi"] and "ZeroDivisionError" in job.stderr
