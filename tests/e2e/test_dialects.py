"""Jobs started with the command lines of torchrun, Paddle's launcher and mpiexec."""

import json
import socket
import subprocess
import sys

import pytest

from support import devices, needs
from support.jobs import run, write_script
from support.programs import program

SHOW = program("environment/show.py")


def shown(job, *names):
    """For each rank, its RANK and these variables."""
    environments = (json.loads(line)["env"] for line in job.stdout.splitlines())
    return sorted([env.get(name) for name in ("RANK", *names)] for env in environments)


@pytest.mark.slow
def test_master_port_is_the_ranks_in_every_attempt_and_a_busy_one_is_named(closed_port):
    script, port = program("environment/serve_master_port.py"), closed_port
    with socket.create_server(("127.0.0.1", port)):
        line = [
            "--nproc_per_node=2",
            "--master_port",
            port,
            "--max_restarts=1",
            "--role=t",
            script,
            "-n",
            "1",
        ]
        refused = run(*line, expect=125)
        no_store = run("--nnodes=2", "--node_rank=0", "--master_port", port - 1, script, expect=2)
    assert f"{port}: the port is in use; it is the one after MASTER_PORT" in no_store.stderr
    assert f"cannot use port {port}" in refused.stderr and "--master-port" in refused.stderr
    job = run(*line, env={"OMP_NUM_THREADS": ""})
    assert job.stdout.splitlines() == [f"{port} 1 t ['-n', '1']"] * 2
    assert "warning" not in job.stderr


def test_output_goes_where_torchrun_would_send_it(tmp_path):
    script = program("output/three_lines.py")
    job = run(
        *("--nproc-per-node", 4, "-t", "0:1,3:3", "-r", "1:3", "--local-ranks-filter", "0,1,2"),
        *("--duplicate-stdout-filters", "loss", "--log-dir", tmp_path / "logs", script),
    )
    assert sorted(job.stdout.splitlines()) == ["[default0]:loss 0", "[default0]:out 0", "loss 2", "out 2"]
    assert sorted(line for line in job.stderr.splitlines() if "dlaunch" not in line) == ["err 0", "err 2"]
    (attempt,) = tmp_path.glob("logs/*/attempt_0")
    assert (attempt / "1/stdout.log").read_text() == "out 1\nloss 1\n"
    assert (attempt / "3/stderr.log").read_text() == "err 3\n"
    assert (attempt / "filtered_stdout.log").read_text() == "[default0]:loss 0\n"


def test_record_writes_the_error_file_and_a_good_job_leaves_no_folder(tmp_path):
    needs.package("torch")
    script = program("verdict/raise_under_record.py")
    env = {"TMPDIR": str(tmp_path)}
    job = run("--standalone", SHOW, env=env)
    assert shown(job, "WORLD_SIZE") == [["0", "1"]]
    assert not list(tmp_path.glob("dlaunch-*"))
    assert "ValueError: bad batch" in run("--standalone", script, env=env, expect=1).stderr
    (file,) = tmp_path.glob("dlaunch-errors-*/error-0.json")
    assert json.loads(file.read_text())["message"]["message"] == "ValueError: bad batch"


def start_pods(cluster, **more):
    """As Kubeflow's operator does: its variables, no flags, and a home for each pod."""
    homes, jobs, script = [], [], program("control/gather_then_sleep.py")
    for index, host in enumerate(cluster.hosts):
        (home := cluster.folder / f"home-{index}").mkdir()
        homes.append({"HOME": str(home), **more})
        pod = {
            "NNODES": 2,
            "NPROC_PER_NODE": 2,
            "NODE_RANK": index,
            "MASTER_ADDR": "node0",
            "MASTER_PORT": 23456,
        }
        env = {f"PET_{name}": str(value) for name, value in pod.items()}
        jobs.append(cluster.launch(host, script, env={**env, "RANK": str(index), **homes[-1]}))
    for job in jobs:
        job.expect("ready", 2)
    return homes, jobs


STORE = ("--store", "tcp://node0:23457")


def test_pods_without_a_token_run_and_obey_only_their_own_user(make_cluster):
    cluster = make_cluster(2)
    homes, jobs = start_pods(cluster)
    assert sorted(jobs[1].stdout.splitlines()) == [
        f"ready {rank} [0, 1, 2, 3] node0 23456" for rank in (2, 3)
    ]
    assert [job.stderr.count("warning") for job in jobs] == [1, 1]
    for command in ("stacks", "stop"):
        refused = run(command, *STORE, wrap=cluster.infra.wrap, expect=125)
        assert "without a token" in refused.stderr and "DLAUNCH_TOKEN" in refused.stderr
        assert "training_loop" not in refused.output
    assert "running" in run("status", *STORE, wrap=cluster.infra.wrap).stdout
    inside = {"wrap": cluster.hosts[1].wrap, "env": homes[1]}
    stacks = run("stacks", **inside).stdout
    assert "training_loop" in stacks and "no stacks of node0" in stacks
    run("stop", **inside)
    assert [job.wait() for job in jobs] == [143, 143]


def test_a_token_restores_remote_control_of_pods(make_cluster):
    cluster, token = make_cluster(2), {"DLAUNCH_TOKEN": "a secret of this job"}
    _, jobs = start_pods(cluster, **token)
    assert not any("warning" in job.stderr for job in jobs)
    outside = {"wrap": cluster.infra.wrap, "env": token}
    assert "training_loop" in run("stacks", *STORE, **outside).stdout
    run("stop", *STORE, **outside)
    assert [job.wait() for job in jobs] == [143, 143]


def test_paddles_ips_give_each_host_its_place(make_cluster, tmp_path):
    cluster = make_cluster(2)
    ips = ",".join(host.address for host in reversed(cluster.hosts))
    jobs = [cluster.launch(host, "--ips", ips, "--log_dir", host.name, SHOW) for host in cluster.hosts]
    assert [job.wait() for job in jobs] == [0, 0]
    assert json.loads((tmp_path / "node0/workerlog.0").read_text())["env"]["PADDLE_TRAINER_ID"] == "1"


@pytest.mark.slow
@pytest.mark.usefixtures("no_device_settings")
def test_paddles_devices_are_the_hosts_numbers():
    show = ("--no-prefix", SHOW)
    gpus = {**devices.nvidia(4), "CUDA_VISIBLE_DEVICES": "1,2,3"}
    job = run("--gpus", "3,1", *show, env=gpus)
    assert shown(job, "CUDA_VISIBLE_DEVICES", "FLAGS_selected_gpus") == [["0", "3,1", "0"], ["1", "3,1", "1"]]
    assert "no device 0 here" in run("--devices", "0", *show, env=gpus, expect=2).stderr
    job = run("--xpus", "2", *show, env=devices.kunlunxin(4))
    assert shown(job, "XPU_VISIBLE_DEVICES", "FLAGS_selected_xpus") == [["0", "2", "0"]]


def test_mpiexecs_line_runs_python_with_mpi(tmp_path):
    script = write_script(tmp_path, "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))")
    assert run("-np", 3, "--no-prefix", sys.executable, script).stdout.split() == ["3"] * 3


def test_our_own_line_neither_loads_nor_shows_the_other_launchers_flags():
    def help_and_imports(*words):
        command = [sys.executable, "-X", "importtime", "-m", "dlaunch", *words, "--help"]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)

    plain = help_and_imports("--nproc", "8")
    assert "dialects." not in plain.stderr and "rdzv" not in plain.stdout
    assert help_and_imports("--rdzv-id", "j").stdout == plain.stdout
