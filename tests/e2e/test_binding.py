"""--bind, and the warnings of crowded ranks, by the real affinities and memory policies of real ranks."""

import json
import os
import re
import sys

import pytest

import dlaunch
from dlaunch.launcher.binding import topology
from support import devices, needs, rocm, sysfs
from support.jobs import ROOT, Job, run, write_script
from support.programs import program
from support.quotas import control_group
from support.slurm import Slurm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")

WHERE = program("binding/where.py")
PINNED = "pinned onto the same cores"
PCI = ["0000:3b:00.0", "0000:af:00.0"]


@pytest.fixture(autouse=True)
def cpus(monkeypatch):
    """The test and its jobs run on two CPUs, of two cores of the first NUMA node."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = os.sched_getaffinity(0)
    two = [core[0] for core in topology.read(before).nodes[0].cores[:2]]
    if len(two) < 2:
        needs.lacking("two cores")
    os.sched_setaffinity(0, two)
    yield two
    os.sched_setaffinity(0, before)


def places(job, *keys):
    reports = sorted(map(json.loads, re.findall("where (.*)", job.stdout)), key=lambda each: each["name"])
    return [tuple(map(each.get, keys)) if keys else each["cpus"] for each in reports]


def warnings(job):
    return re.findall("warning: (.*)", job.stderr)


@pytest.mark.parametrize("preload", ["numpy", "none"])
def test_ranks_have_cores_of_their_own_in_every_attempt(cpus, preload):
    job = run("--nproc", 2, "--bind", "cores", "--preload", preload, "--max-restarts", 1, "-v", WHERE, "fail")
    assert places(job, "cpus", "memory", "threads") == [([cpu], "prefer:0", "1") for cpu in sorted(cpus * 2)]
    assert ("preloaded numpy" in job.stderr) == (preload == "numpy") and not warnings(job)
    assert re.search(f"rank 1 on .* is bound to CPU {cpus[1]} and the memory of NUMA node 0\n", job.stderr)


def test_nothing_is_bound_unless_asked_and_a_dry_run_shows_what_would_be(cpus):
    assert places(run("--nproc", 2, WHERE), "cpus", "memory") == [(cpus, "default")] * 2
    plan = run("--nproc", 2, "--dry-run", WHERE, env={"DLAUNCH_BIND": "cores"}).stdout
    assert re.findall(r"bound to CPU (\d+)", plan) == list(map(str, cpus))
    plan = run("--hosts", "a,b", "--bind", "numa", "--dry-run", WHERE).stdout
    assert "Each host binds its ranks" in plan and "bound to" not in plan


def test_programs_are_bound_as_the_real_mpirun_binds_them():
    show = ["sh", "-c", "echo $OMPI_COMM_WORLD_RANK $(grep Cpus_allowed_list /proc/self/status)"]
    everything = topology.read(range(os.cpu_count())).cores
    os.sched_setaffinity(0, [cpu for core in everything for cpu in core])  # mpirun disregards a mask
    line = ["--allow-run-as-root", "-n", len(everything), "--map-by", "core", "--bind-to", "core", *show]
    theirs = run(*line, command=[needs.program("mpirun.openmpi")])
    ours = run("--no-prefix", "--report-bindings", *line)
    assert sorted(ours.stdout.splitlines()) == sorted(theirs.stdout.splitlines())
    assert ours.stderr.count("is bound to") == len(everything)


def test_ranks_go_to_their_accelerators(cpus, tmp_path, no_device_settings):
    wrap = sysfs.made_up(tmp_path, [cpus[:1], cpus[1:]], devices={PCI[0]: 1, PCI[1]: 0})
    env = devices.nvidia(2, pci=PCI)
    job = run("--bind", "numa", WHERE, wrap=wrap, env=env)
    assert places(job) == [cpus[1:], cpus[:1]] and not warnings(job)
    assert places(job, "memory")[1] == ("prefer:0",)
    job = run("--numa-binding", "node", WHERE, wrap=wrap, env={**env, "CUDA_VISIBLE_DEVICES": "1"})
    assert places(job, "cpus", "threads") == [(cpus[:1], "1")]
    job = run("--bind", "numa", WHERE, wrap=["taskset", "-c", str(cpus[0]), *wrap], env=env)
    assert places(job) == [cpus[:1]] * 2
    assert ["NUMA node 1, none of whose CPUs" in text for text in warnings(job)] == [True]


def test_ranks_go_to_the_amd_gpus_and_partitions_that_both_masks_leave(cpus, tmp_path, no_device_settings):
    wrap = rocm.host(tmp_path / "amd", rocm.Gpu(numa_node=1, partitions=2), rocm.Gpu(numa_node=0))
    wrap += sysfs.made_up(tmp_path / "numa", [cpus[:1], cpus[1:]])
    env = {"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "1,0"}
    job = run("--bind", "numa", WHERE, wrap=wrap, env=env)
    assert places(job) == [cpus[1:], cpus[:1]] and not warnings(job)


def test_roles_share_a_node_out_together(cpus, tmp_path, no_device_settings):
    wrap = sysfs.made_up(tmp_path, [cpus[:1], cpus[1:]], devices={PCI[0]: 0})
    (roles := tmp_path / "job.toml").write_text(
        f'[a]\ncommand = ["{WHERE}"]\ndevice = "cpu"\nenv = {{OMP_NUM_THREADS = "3"}}\n'
        f'[b]\ncommand = ["{WHERE}"]\n'
    )
    line, options = ["--bind", "cores", "--roles", roles], {"wrap": wrap, "env": devices.nvidia(1, pci=PCI)}
    assert places(run(*line, **options), "cpus", "threads") == [(cpus[1:], "3"), (cpus[:1], "1")]
    plan = run("--dry-run", *line, **options).stdout
    assert re.findall(r"bound to CPU (\d+)", plan) == list(map(str, reversed(cpus)))


def test_nodes_on_one_machine_and_spawned_ranks_share_it_out_too(cpus):
    apart = [([cpu], "1") for cpu in cpus]
    assert places(run("--hosts", "localhost,localhost", "--bind", "cores", WHERE), "cpus", "threads") == apart
    assert places(run("--bind", "cores", WHERE, "spawn"), "cpus", "threads") == [(cpus, "2"), *apart]


def test_a_call_is_bound_by_the_variable(cpus):
    found = dlaunch.launch(lambda: sorted(os.sched_getaffinity(0)), 2, env={"DLAUNCH_BIND": "cores"})
    assert found == [cpus[:1], cpus[1:]]


def test_threads_follow_a_quota_unless_the_user_chose(cpus):
    with control_group(cpus=1) as group:
        wrap = ["sh", "-c", f'echo $$ > {group}/cgroup.procs; exec "$@"', "sh"]
        assert places(run("--bind", "cores", WHERE, wrap=wrap), "cpus", "threads") == [(cpus, "1")]
    job = run("--bind", "cores", "--nproc", 2, WHERE, env={"OMP_NUM_THREADS": "2"})
    assert places(job, "cpus", "threads") == [([cpu], "2") for cpu in cpus]


def test_cpus_are_bound_where_a_memory_policy_is_refused(cpus, tmp_path):
    wrap = [*sysfs.made_up(tmp_path, [cpus[:1], cpus[1:]]), sys.executable]
    job = run("--nproc", 2, "--bind", "numa", WHERE, wrap=[*wrap, program("binding/refuse_memory_policy.py")])
    assert places(job, "cpus", "memory") == [([cpu], "default") for cpu in cpus]
    assert ["--cap-add SYS_NICE" in text for text in warnings(job)] == [True]


def test_an_inherited_memory_policy_is_kept(cpus):
    job = run("--nproc", 2, "--bind", "cores", WHERE, wrap=[needs.program("numactl"), "--membind=0"])
    assert places(job, "cpus", "memory") == [([cpu], "bind:0") for cpu in cpus]


def test_off_linux_the_job_runs_unbound_and_says_so(cpus):
    job = run(
        "--nproc", 2, "--bind", "cores", WHERE, env={"PYTHONPATH": str(ROOT / "tests/support/not_linux")}
    )
    assert places(job) == [cpus] * 2 and "binding ranks needs Linux" in job.stderr


def test_ranks_stay_within_slurms_mask(cpus, two_hosts):
    with Slurm(two_hosts, "TaskPlugin=task/affinity") as slurm:
        step = ["srun", "-N2", "--cpus-per-task=4"]
        job = slurm.run(*step, "--cpu-bind=none", "dlaunch", "--nproc=2", "--bind=cores", str(WHERE))
        assert places(job) == [cpus[:1], cpus[1:]] * 2
        mask = f"--cpu-bind=mask_cpu:{1 << cpus[1]:x}"
        job = slurm.run(*step, mask, "dlaunch", "--nproc=4", "--bind=numa", str(WHERE))
        assert places(job) == [cpus[1:]] * 8
        assert "ask for more with --cpus-per-task" in job.stderr


def test_openmp_pins_ranks_together_unless_they_are_bound(cpus):
    needs.package("torch")
    line, env = ["--nproc", 2, program("binding/torch_threads.py")], {"OMP_PROC_BIND": "true"}
    job = run(*line, env=env)
    (warning,) = warnings(job)
    assert PINNED in warning and "OMP_PROC_BIND=true" in warning and "--bind cores" in warning
    job = run("--bind", "cores", "--preload", "torch", *line, env={**env, "OMP_NUM_THREADS": "2"})
    assert sorted(job.stdout.splitlines()) == [f"[{rank}] 2 threads on [{cpus[rank]}]" for rank in (0, 1)]
    assert "preloading nothing: with OMP_PROC_BIND=true" in job.stderr and not warnings(job)


def test_a_wrapper_that_pins_its_children_together_is_found_while_they_run(cpus):
    with Job("--nproc", 2, "sh", "-c", f"taskset -c {cpus[1]} sleep 100; true") as job:
        job.expect(f"{PINNED} (CPU {cpus[1]})")


@pytest.mark.parametrize(("nproc", "step", "count"), [(2, 0, 1), (2, 1, 0), (4, 1, 0)])
def test_a_script_that_pins_itself_is_warned_once_if_cores_are_free(cpus, tmp_path, nproc, step, count):
    source = f"""
        import os
        os.sched_setaffinity(0, [{cpus}[int(os.environ["RANK"]) * {step} % 2]])
        raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    job = run("--nproc", nproc, "--max-restarts", 1, write_script(tmp_path, source))
    assert job.stderr.count(PINNED) == count


def test_ranks_that_outnumber_their_cpus_by_far_are_warned_of(cpus):
    assert not warnings(run("--nproc", 4, "true"))
    (warning,) = warnings(run("--nproc", 9, "--max-restarts", 1, "false", expect=1))
    assert warning.startswith("9 ranks share 2 usable CPUs")
    (warning,) = warnings(run("--nproc", 4, "true", wrap=["taskset", "-c", str(cpus[0])]))
    assert warning.startswith("4 ranks share 1 usable CPU,") and "a mask or a cpuset" in warning
