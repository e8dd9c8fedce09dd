"""Open MPI 5 (the wheel) and 4.1 (Debian's) under dlaunch, through their own libpmix."""

import contextlib
import json
import re
import signal
import socket
import sys

import psutil
import pytest

from support import needs, open_mpi
from support.jobs import Job, alive, eventually, run, write_script
from support.programs import program
from support.sshd import Logins

WORLD, FAIL, LEAVE = map(program, ("open_mpi/world.py", "open_mpi/fail.py", "departures/leave.py"))
each_kind = pytest.mark.parametrize("kind", open_mpi.KINDS)


def side_by_side(kind, commands):
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(Job("--nproc", 2, *each, env=open_mpi.variables(kind))) for each in commands
        ]
        for job in jobs:
            job.wait()
    return jobs


def pmix_hosts(job):
    return [child for child in psutil.Process(job.process.pid).children() if "pmix" in child.cmdline()]


def test_mpi4py_finds_its_world_however_it_finds_its_library(tmp_path):
    python = needs.side_python("openmpi")
    job = run("--nproc", 3, "--python", python, WORLD)
    assert job.stdout.count("Open MPI 5: sum 6 of 3") == 3
    assert job.stderr.count("\n") == 1 and "preloaded numpy" in job.stderr

    # As a module sets it, in a batch script: there Open MPI 4 would start alone.
    env = {"MPI4PY_MPIABI": "openmpi", "LD_LIBRARY_PATH": str(open_mpi.folder("debian"))}
    env |= {"SLURM_JOBID": "1", "SLURM_NODELIST": "here"}
    assert run("--nproc", 2, WORLD, env=env).stdout.count("Open MPI 4: sum 3 of 2") == 2

    # Nothing tells of it beforehand.
    wrapper = write_script(tmp_path, f"MPI4PY_MPIABI=openmpi {sys.executable} {WORLD}; exit $?", "wrapper.sh")
    assert run("--nproc", 2, "sh", wrapper).stdout.count("Open MPI 4: sum 3 of 2") == 2


@each_kind
def test_behind_a_wrapper_that_was_written_for_mpich_it_fails_and_does_not_run_alone(kind):
    command = f'unset PMI_FD; {sys.executable} -c "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"'
    with Job("--nproc", 2, "sh", "-c", command, env=open_mpi.variables(kind)) as job:
        assert job.wait() != 0 and not job.stdout
    assert "MPI_Init" in job.stderr, job.output


@each_kind
def test_a_rank_may_run_compiled_programs_in_turn_but_no_child_takes_its_place(kind, tmp_path):
    made = open_mpi.compiled(kind, program("children/of_c.c"), tmp_path)
    job = run("--nproc", 2, "sh", "-c", '"$0" "$0" && "$0"', made)
    assert job.stdout.count("sum") == job.stdout.count("sum 2") == 4
    assert job.stdout.count("child failed 1") == 2


@each_kind
def test_several_programs_know_their_numbers_and_the_universes_size(kind, tmp_path):
    source = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        print(world.rank, world.Get_attr(MPI.APPNUM), world.Get_attr(MPI.UNIVERSE_SIZE), world.allreduce(1))
    """
    script = write_script(tmp_path, source)
    job = run("--no-prefix", "-usize", 7, "-n", 1, script, ":", "-n", 2, script, env=open_mpi.variables(kind))
    assert sorted(job.stdout.splitlines()) == ["0 0 7 3", "1 1 7 3", "2 1 7 3"]


def test_roles_are_worlds_of_their_own_on_different_mpis(tmp_path):
    tables = [
        f'[{kind}]\ncommand = ["{WORLD}"]\nnproc = 2\nenv = {{ MPI4PY_LIBMPI = "{library}" }}\n'
        for kind in open_mpi.KINDS
        for library in open_mpi.variables(kind).values()
    ]
    job = run("--roles", write_script(tmp_path, "".join(tables), "job.toml"))
    assert [job.stdout.count(f"Open MPI {version}: sum 3 of 2") for version in (4, 5)] == [2, 2]


@each_kind
def test_children_of_a_python_rank_are_worlds_of_one(kind):
    job = run("--nproc", 2, program("children/of_mpi4py.py"), env=open_mpi.variables(kind))
    for line in ("forked [0, 7, 1]", "started [12, 11, 11]", "run [11, 11]"):
        assert line in job.stdout
    assert job.stdout.count("sum 2") == 2


@each_kind
def test_failures_are_named_and_restarted(kind):
    ways = [[FAIL, how] for how in ("abort", "fatal", "raise", "pool", "publish")]
    *failed, restarted = side_by_side(kind, [*ways, ["--max-restarts", 1, FAIL, "kill"]])
    unserved = "which dlaunch does not serve on Open MPI"
    expected = [
        (7, "called MPI_Abort with code 7"),
        (6, "called MPI_Abort with code 6"),
        (1, "ValueError: a bad batch"),
        (1, f"called MPI_Comm_spawn, {unserved}"),
        (1, f"called MPI_Publish_name.*{unserved}"),
    ]
    for job, (status, words) in zip(failed, expected, strict=True):
        assert job.returncode == status and re.search(f"failed: rank 1 on .*{words}", job.stderr), job.output
    assert "MPI_ERR_RANK" in failed[1].stderr.partition("failed: rank 1")[2]
    assert restarted.returncode == 0 and restarted.stdout.count("sum 2") == 2, restarted.output
    assert re.search("rank 1 on .* was killed by SIGKILL", restarted.stderr)


@each_kind
def test_a_rank_that_leaves_is_named_if_others_need_it(kind, tmp_path):
    made = open_mpi.compiled(kind, program("departures/leave.c"), tmp_path)
    cases = {
        (LEAVE, "mpi4py", "before", "barrier"): "MPI_Init",
        (made, "return", "nothing"): "MPI_Finalize",
        (made, "finalize", "barrier"): "an MPI call",
    }
    *failed, abrupt = side_by_side(kind, [*cases, (LEAVE, "mpi4py", "kill", "nothing")])
    for job, call in zip(failed, cases.values(), strict=True):
        verdict = rf"failed: rank 1 on \S+ left early: .* while rank 0 still needed it in {call}"
        assert job.returncode == 1 and re.search(verdict, job.stderr), job.output
    assert abrupt.returncode == 0, abrupt.output


@each_kind
def test_across_hosts_it_takes_the_real_interface_and_leaves_nothing_behind(kind, make_cluster, tmp_path):
    cluster, temporary = make_cluster(2), tmp_path / "tmp"
    temporary.mkdir()
    env = {**open_mpi.variables(kind), "TMPDIR": str(temporary)}

    def start(port, *command):
        """Ranks 0, 1 and 2, or with `--nproc 1` only two."""
        shape = ["--nnodes", 2, "--store", f"tcp://node0:{port}", "--node-rank"]
        return [
            cluster.launch(host, *shape, number, "--nproc", number + 1, *command, env=env)
            for number, host in enumerate(cluster.hosts)
        ]

    def output(nodes, status):
        assert [node.wait() for node in nodes] == [status] * 2, "".join(node.output for node in nodes)
        return "".join(node.output for node in nodes)

    def leftovers():
        return [host.sh(f"find /dev/shm {temporary} -mindepth 1") for host in cluster.hosts]

    assert output(start(29400, program("hosts/sum_with_every_library.py")), 0).count("sums 6 6") == 3
    restarted = output(start(29401, "--max-restarts", 1, FAIL, "kill"), 0)
    assert restarted.count("sum 3") == 3 and re.search("rank 1 on node1 was killed by SIGKILL", restarted)
    # No rank is left on node 1 to meet rank 0 in MPI_Finalize.
    output(start(29402, "--nproc", 1, FAIL, "leave"), 0)
    assert leftovers() == ["", ""]

    nodes = start(29403, FAIL, "sleep")
    nodes[1].expect("asleep")
    assert "_segment" in leftovers()[1]
    family = [member.pid for node in nodes for member in node.descendants()]
    for node in nodes:
        node.process.kill()
    eventually(lambda: not any(map(alive, family)))
    assert leftovers() == ["", ""]


def test_over_ssh_it_restarts_and_leaves_nothing_behind(make_cluster):
    cluster = make_cluster(2)
    options = [f"--env={name}={value}" for name, value in open_mpi.variables("wheel").items()]
    options += ["--hosts", "node0:1,node1:2", "--max-restarts", 1]
    job = cluster.launch(
        cluster.infra, *options, FAIL, "kill", env=cluster.enter_context(Logins(cluster)).env
    )
    assert job.wait() == 0 and job.stdout.count("sum 3") == 3, job.output
    assert "rank 1 on node1 was killed by SIGKILL" in job.stderr
    assert [host.sh("ls /dev/shm") for host in cluster.hosts] == ["", ""]


def test_two_mpis_in_one_world_are_refused(tmp_path):
    made = open_mpi.compiled("debian", program("children/of_c.c"), tmp_path)
    job = run("-n", 1, FAIL, "sleep", ":", "-n", 1, made, expect=1)
    assert re.search("rank 1 .* has started Open MPI, and rank 0 an MPI of MPICH's family", job.stderr)


def test_a_rank_may_run_mpirun_itself(tmp_path):
    # Each removes and makes again a folder in TMPDIR as it starts, which fails another that starts with it.
    apart = ["sh", "-c", 'TMPDIR=$(mktemp -d -p "$0") exec "$@"', tmp_path]
    mpirun = [needs.program("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe"]
    mpirun += ["--mca", "btl", "self,vader", "-n", 3]
    job = run("--nproc", 2, *apart, *mpirun, sys.executable, WORLD, env=open_mpi.variables("debian"))
    assert job.stdout.count("Open MPI 4: sum 6 of 3") == 6


def test_the_death_of_the_pmix_server_ends_the_attempt():
    with Job("--nproc", 2, FAIL, "sleep", env=open_mpi.variables("wheel")) as job:
        job.expect("asleep")
        (host,) = pmix_hosts(job)
        with open(f"/proc/{job.process.pid}/maps") as maps:
            assert not re.search("libpmix|mpi4py", maps.read())
        host.send_signal(signal.SIGSEGV)
        assert job.wait() != 0
    assert re.search(r"cannot serve Open MPI: .*libpmix.so.2\) was killed by SIGSEGV", job.stderr)


def test_a_pmix_server_that_hangs_ends_the_attempt(tmp_path):
    source = "import sys\nfrom mpi4py import MPI\nprint('started', flush=True)\nsys.stdin.read()"
    source += "\nMPI.COMM_WORLD.Barrier()"
    impatient = (  # only from MPI_Finalize on, since a busy machine starts the server slowly
        "from dlaunch.launcher.agent.pmix import service;"
        "service.PmixService._on_finalize = lambda *_: setattr(service, '_PING_PERIOD', 0.1);"
        "from dlaunch.launcher.cli import main; main()"
    )
    options = {"command": [sys.executable, "-c", impatient], "stdin": -1, "env": open_mpi.variables("debian")}
    with Job("--nproc", 2, write_script(tmp_path, source), **options) as job:
        job.expect("started", 2)
        (host,) = pmix_hosts(job)
        host.suspend()
        job.process.stdin.close()
        assert job.wait() != 0
    assert re.search("cannot serve Open MPI: .* does not answer", job.stderr) and not alive(host.pid)


def test_a_job_without_open_mpi_starts_no_server_even_if_a_stranger_calls(tmp_path):
    source = "from mpi4py import MPI\nimport sys\nsys.stdin.read()"
    source = f"import os\nprint(os.environ['PMIX_SERVER_URI4'], flush=True)\n{source}"
    with Job(write_script(tmp_path, source), stdin=-1) as job:
        job.expect("\n", 2)
        with socket.create_connection(("127.0.0.1", int(job.stdout.rpartition(":")[2])), 30) as stranger:
            stranger.sendall(bytes(16))
            assert stranger.recv(1) == b""
        assert not pmix_hosts(job)
        job.process.stdin.close()
        assert job.wait() == 0


def test_a_script_that_knows_only_mpiruns_variables_gets_them_on_any_mpi(tmp_path):
    source = """
        import os
        import dlaunch
        rank, size = os.environ.get("OMPI_COMM_WORLD_RANK", 0), os.environ.get("OMPI_COMM_WORLD_SIZE", 1)
        print(rank, size, dlaunch.init().size)
    """
    job = run("--nproc", 2, "--no-prefix", write_script(tmp_path, source))
    assert sorted(job.stdout.splitlines()) == ["0 2 2", "1 2 2"]


def test_the_health_check_passes_on_open_mpi():
    checks = json.loads(run("health-check", "--json", env=open_mpi.variables("debian")).stdout)["checks"]
    found = {check["name"]: (check["status"], check["detail"]) for check in checks}
    assert found["mpi"][0] == found["all-reduce"][0] == "ok" and "Open MPI v4" in found["mpi"][1]
