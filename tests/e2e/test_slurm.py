"""Jobs on a real Slurm of two nodes."""

import json
import os
import re
import shlex
import sys

import pexpect
import psutil
import pytest

from dlaunch.collectives.slurm import store_ports
from support import open_mpi
from support.hosts import ONLY_TCP
from support.jobs import ROOT
from support.programs import copy_program, program
from support.redis import PASSWORD, RedisServer
from support.slurm import CPUS


@pytest.fixture(scope="module", autouse=True)
def _programs(two_hosts):
    """Under short names, in the folder where jobs start."""
    copy_program(two_hosts.folder, "mpi/show_slurm_placement.py", "who.py")
    copy_program(two_hosts.folder, "ending/fail_in_rank_1.py", "fail.py")
    copy_program(two_hosts.folder, "signals/wait_for_file.py", "wait.py")
    copy_program(two_hosts.folder, "slurm/show_world.py", "world.py")
    (two_hosts.folder / "scripts").symlink_to(ROOT / "scripts")


def batch(slurm, options, script, expect=0):
    job = slurm.submit(*options.split(), "--wrap", script)
    assert job.wait() == expect, job.output
    return job


def hosts(job):
    return re.findall(r"hosts=(.*?);", job.output)


def worlds(job):
    return re.findall(r"world=(.*?);", job.output)


def suggestion(job):
    (line,) = set(re.findall(r"^    (.*dlaunch .*)$", job.output, re.MULTILINE))
    return line


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_needs_no_options(slurm, mpi):
    job = slurm.run("srun", "-N2", f"--mpi={mpi}", "dlaunch", "who.py")
    assert hosts(job) == ["node0,node1"]
    assert re.search(r"job=(\d+) slurm=\1 ", job.stdout)


def test_several_programs_reach_the_nodes_although_srun_splits_at_a_colon(slurm):
    show = "sh -c 'echo $0 $RANK $(hostname)'"
    job = batch(slurm, "-N2 --ntasks-per-node=2", f"dlaunch -n 1 {show} a : -n 3 {show} b")
    assert sorted(re.findall(r"\] (\w \d node\d)", job.output)) == [
        "a 0 node0",
        "b 1 node0",
        "b 2 node1",
        "b 3 node1",
    ]


def test_open_mpi_joins_dlaunchs_world_and_not_slurms(slurm):
    library, script = open_mpi.variables("debian")["MPI4PY_LIBMPI"], program("open_mpi/world.py")
    job = batch(
        slurm, "-N2 --ntasks-per-node=2", f"SLURM_MPI_TYPE=pmix MPI4PY_LIBMPI={library} dlaunch {script}"
    )
    assert job.output.count("Open MPI 4: sum 10 of 4") == 4


def test_several_tasks_on_a_node_are_refused_with_a_line_that_works(slurm):
    refused = slurm.run("srun", "-N2", "--ntasks-per-node=2", "dlaunch", "who.py", expect=2)
    assert hosts(refused) == []
    assert hosts(slurm.run(*shlex.split(suggestion(refused)))) == ["node0,node0,node1,node1"]


def test_a_node_count_that_contradicts_the_step_is_refused(slurm):
    refused = slurm.run("srun", "-N2", "dlaunch", "--nnodes", "3", "who.py", expect=2)
    assert suggestion(refused) == "srun --nodes=2 --ntasks=2 --ntasks-per-node=1 dlaunch who.py"


def test_the_sbatch_example_trains(slurm):
    job = slurm.submit("scripts/examples/train.sbatch", "--steps", "5")
    assert job.wait() == 0, job.output
    assert job.output.count("trained on 4 ranks") == 1


@pytest.mark.parametrize("gpus", ["--gpus-per-task=1", "--gpus-per-node=2"])
def test_a_batch_script_starts_one_step_whose_agents_own_the_nodes(slurm, gpus):
    job = batch(slurm, f"-N2 -n4 --ntasks-per-node=2 -c2 {gpus}", "SRUN_CPUS_PER_TASK=2 dlaunch who.py")
    assert hosts(job) == ["node0,node0,node1,node1"]
    assert f"job={job.id} slurm={job.id} step=0" in job.output
    assert f"shares={CPUS}/0,1;" in job.output


def test_a_shape_that_would_leave_a_rank_without_its_gpu_is_refused(slurm):
    refused = batch(slurm, "-N2 -n3 --gpus-per-task=1", "dlaunch who.py", expect=2)
    assert hosts(batch(slurm, "-N2 -n3 --gpus-per-task=1", suggestion(refused))) == ["node0,node1"]


def test_the_line_for_a_batch_script_with_several_tasks_keeps_the_whole_allocation(slurm):
    shape = "-N2 --ntasks-per-node=2 -c2 --gpus-per-task=1"
    job = batch(slurm, shape, suggestion(batch(slurm, shape, "srun dlaunch who.py", expect=2)))
    assert hosts(job) == ["node0,node0,node1,node1"]
    assert f"shares={CPUS}/0,1;" in job.output


def test_nodes_run_as_many_ranks_as_they_have_tasks_unless_told_otherwise(slurm):
    script = "dlaunch who.py && dlaunch --nproc 1 who.py && dlaunch --nnodes 1 who.py"
    job = batch(slurm, "-N2 -n3", script)
    assert hosts(job) == ["node0,node0,node1", "node0,node1", "node0,node0"]
    assert re.findall(r"step=(\w+)", job.output) == ["0", "1", "None"]


def test_cpus_are_not_mistaken_for_tasks(slurm):
    assert hosts(batch(slurm, "-N2 --exclusive", "dlaunch who.py")) == ["node0,node1"]


def test_without_srun_the_line_to_use_is_printed(slurm):
    job = batch(slurm, "-N2 --ntasks-per-node=2", f"PATH=/nowhere {sys.executable} -m dlaunch who.py", 2)
    assert hosts(batch(slurm, "-N2 --ntasks-per-node=2", suggestion(job))) == ["node0,node0,node1,node1"]


@pytest.mark.parametrize(("nodes", "expected"), [(1, "node0"), (2, "node0,node1")])
def test_under_salloc_the_ranks_run_on_the_nodes_and_not_on_the_login_host(slurm, nodes, expected):
    job = slurm.run("salloc", f"-N{nodes}", "dlaunch", "--metrics", "0", "who.py")
    assert hosts(job) == [expected]
    assert sorted(re.findall(r"the metrics of (\w+) are at", job.stderr)) == sorted({*expected.split(",")})


@pytest.mark.parametrize(("shape", "expected"), [("-N1 -n2", "node0,node0"), ("-N2", "node0,node1")])
def test_an_interactive_shell_launches_on_its_nodes(slurm, shape, expected):
    program, *args = [*slurm.cluster.infra.wrap, "srun", *shape.split(), "--pty", "bash", "--norc"]
    env = {**os.environ, **slurm.env, "PS1": "prompt>"}
    with pexpect.spawn(program, args, env=env, encoding="utf-8", timeout=60) as shell:
        shell.sendline("dlaunch who.py; exit")
        shell.expect(f"hosts={expected};")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0


def test_a_failing_rank_gives_its_status_to_every_node_and_to_the_job(slurm):
    job = batch(slurm, "-N2", "SLURM_KILL_BAD_EXIT=1 dlaunch --report failed.json fail.py status 7", expect=7)
    assert all(re.search(rf"node{n}: task {n}: Exited with exit code 7", job.output) for n in (0, 1))
    assert json.loads((slurm.cluster.folder / "failed.json").read_text())["job_id"] == job.id


def test_jobs_and_steps_on_the_same_nodes_at_once_stay_apart(slurm):
    launch = "dlaunch wait.py go"
    two_steps = slurm.submit("-N2", "--wrap", f"{launch} & {launch} && wait $!")
    other = slurm.start("srun", "-N2", *launch.split())
    two_steps.expect("ready", 4)
    other.expect("ready", 2)
    (slurm.cluster.folder / "go").touch()
    assert (two_steps.wait(), other.wait()) == (0, 0), two_steps.output + other.output


def test_signals_to_the_batch_script_reach_the_ranks(slurm):
    job = slurm.submit("-N2", "--wrap", "exec dlaunch wait.py never")
    job.expect("ready", 2)
    slurm.ask("scancel", "--batch", "--signal=USR1", job.id)
    job.expect("warned", 2)
    slurm.ask("scancel", "--batch", "--signal=INT", job.id)
    assert job.wait() == 130, job.output
    assert job.output.count("] interrupted") == 2


def test_a_detached_job_lasts_as_long_as_its_allocation(slurm):
    job = batch(slurm, "-N2", 'id=$(dlaunch --detach who.py) && echo "id=$id." && dlaunch logs -f $id')
    before, _, after = job.output.partition(f"id={job.id}.")
    assert "ends with its allocation" in before and "hosts=node0,node1;" in after
    refused = slurm.run("srun", "-N1", "dlaunch", "--detach", "who.py", expect=2)
    assert "Slurm would then kill the job" in refused.stderr


def test_a_batch_jobs_ranks_wait_at_their_breakpoints_for_dlaunch_debug(slurm, two_hosts):
    (two_hosts.folder / "stop.py").write_text("import os\nbreakpoint()\nprint('went on')\n")
    job = slurm.submit("-N", 2, "--wrap", "dlaunch --nproc 1 stop.py")
    for rank in range(2):
        job.expect(f"dlaunch debug {job.id} --rank {rank}")
    (commands := two_hosts.folder / "commands").write_text("p os.environ['RANK'] * 3\nc\n" * 2)
    with commands.open() as stdin:
        shown = slurm.run("dlaunch", "debug", job.id, stdin=stdin).stdout
    assert "[0] '000'" in shown and "[1] '111'" in shown
    assert job.wait() == 0 and job.output.count("] went on") == 2


def test_taken_ports_are_passed_over_whatever_holds_them(slurm):
    lines = f"dlaunch who.py && srun dlaunch who.py && UCX_TLS=tcp,self srun {sys.executable} world.py"
    job = batch(slurm, "-N2", f"{sys.executable} {program('slurm/hold_store_ports.py')} sh -c '{lines}'")
    assert hosts(job) == ["node0,node1"] * 2 and worlds(job) == ["node0:0/1,node1:0/1"]
    assert f":{store_ports(int(job.id), 1, 0)[-1]}" in slurm.ask("dlaunch", "status", "--json", job.id)


def test_a_node_with_another_token_is_told_so_and_does_not_search_on(slurm):
    job = slurm.start("srun", "-N2", "-K", "sh", "-c", "DLAUNCH_TOKEN=$SLURM_NODEID exec dlaunch who.py")
    assert job.wait() and "refused the token" in job.stderr


@pytest.fixture
def redis(two_hosts, tmp_path):
    with RedisServer(tmp_path, two_hosts.infra, password=PASSWORD) as server:
        yield server
        assert server.keys_without_expiry() == []


def test_jobs_steps_and_requeues_share_one_redis_and_show_no_password(slurm, redis, tmp_path):
    go, script = tmp_path / "go", tmp_path / "script"
    launch = f"dlaunch -v --store {redis.url} wait.py {go}"
    script.write_text(f"#!/bin/sh\n{launch} &\n{launch} && wait $!\n")
    two_steps = slurm.submit("-N2", "--open-mode=append", script)
    other = slurm.start("srun", "-N2", "dlaunch", "wait.py", go, env={"DLAUNCH_STORE": redis.url})
    two_steps.expect("ready", 4)
    other.expect("ready", 2)
    lines = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    ours = [" ".join(words) for words in lines if str(go) in words]
    assert len(ours) > 8 and not any(PASSWORD in line for line in [*ours, two_steps.output])

    # Killed outright, so that all its keys stay.
    slurm.ask("scancel", "--signal=STOP", two_steps.id)
    slurm.ask("scancel", "--batch", "--signal=STOP", two_steps.id)
    slurm.ask("scancel", "--signal=KILL", f"{two_steps.id}.0", f"{two_steps.id}.1")
    slurm.ask("scontrol", "requeue", two_steps.id)
    two_steps.resume(1)
    two_steps.expect("ready", 8)
    go.touch()
    assert (two_steps.wait(), other.wait()) == (0, 0), two_steps.output + other.output


def test_under_srun_init_meets_through_redis(slurm, redis):
    line, env = ["srun", "-N2", sys.executable, "world.py"], {**ONLY_TCP, "DLAUNCH_STORE": redis.url}
    jobs = [slurm.start(*line, env=env) for _ in range(2)]
    assert [(job.wait(), worlds(job)) for job in jobs] == [(0, ["node0:0/1,node1:0/1"])] * 2
    assert redis.call("KEYS", "*connect-info*") == []  # it holds the job's token
    refused = slurm.run(*line, env={"DLAUNCH_STORE": redis.url.replace(PASSWORD, "wrong")}, expect=1)
    assert "through the Redis of DLAUNCH_STORE" in refused.stderr


# Slurm numbers the nodes by component, and lists them by name. Here those orders differ.
TWO_COMPONENTS = "-w node1 -n2 --gpus-per-task=1 : -w node0 -n1"


def test_a_heterogeneous_batch_job_is_used_whole(slurm):
    lines = [
        "dlaunch who.py",
        "echo typed | dlaunch cat",
        "dlaunch --nnodes 1 who.py",
        "! srun dlaunch who.py",
    ]
    job = batch(slurm, TWO_COMPONENTS, " && ".join(lines))
    assert hosts(job) == ["node1,node1,node0", "node1,node1"]
    assert "2/0,1" in re.search("shares=(.*?);", job.output)[1] and "[0] typed" in job.output
    assert job.output.count("leaves out component 1 (node0)") == 1
    assert "on component 0 alone" in job.output and suggestion(job) == "dlaunch who.py"


def test_a_heterogeneous_allocation_is_used_whole_and_a_step_says_what_it_leaves_out(slurm):
    world = f"{sys.executable} world.py"
    lines = [
        "dlaunch who.py",
        "srun --het-group=1 dlaunch who.py",
        f"srun --het-group=0,1 {world}",
        f"srun {world}",
    ]
    job = slurm.run("salloc", *TWO_COMPONENTS.split(), "sh", "-ec", "\n".join(lines), env=ONLY_TCP)
    assert hosts(job) == ["node1,node1,node0", "node0"]
    assert worlds(job) == ["node1:0/2,node1:1/2,node0:0/1", "node1:0/2,node1:1/2"]
    assert re.findall(r"no task on component (\d)", job.stderr) == ["0", "1"]


@pytest.mark.parametrize("outer", [[], ["salloc", "-N2"]], ids=["a job", "a step of a plain job"])
def test_a_heterogeneous_srun_makes_one_job_of_nodes_that_differ(slurm, outer):
    line = "srun -N1 -n1 -w node1 dlaunch --nproc 1 who.py : -N1 -n1 -w node0 dlaunch --nproc 2 who.py"
    job = slurm.run(*outer, *line.split())
    assert hosts(job) == ["node1,node0,node0"] and "warning" not in job.stderr
