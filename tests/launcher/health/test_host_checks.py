"""Each check of a host by itself, under real conditions or with a made-up /sys."""

import json
import os
import resource
import socket
import subprocess
import sys

import pytest

from dlaunch.launcher import cgroups
from dlaunch.launcher.health.host import Setting, networking, resources, storage
from support import devices, needs
from support.jobs import Job, write_script
from support.programs import program

pytestmark = pytest.mark.usefixtures("no_device_settings")


def results(function, cases, env):
    """Cases of (setting, variables), in one new process."""
    output = devices.python(
        program("health/check_each_environment.py").read_text(), function, json.dumps(cases), env=env
    )
    return [json.loads(line) for line in output.splitlines()]


def expect(result, status, detail="", fix=""):
    found = result if isinstance(result, dict) else vars(result)
    assert found["status"] == status and detail in found["detail"] and fix in (found["fix"] or ""), found
    assert bool(found["fix"]) == (status in ("warn", "fail")), found


def write_files(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def test_more_ranks_than_cores_is_a_warning_that_names_the_quota(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 0.5)
    expect(resources.cpu(Setting(1)), "ok", "quota is 0.5")
    expect(resources.cpu(Setting(4)), "warn", "for 4 ranks", "--cpus 4")


def test_free_memory_is_the_less_of_the_hosts_and_the_cgroups(tmp_path, monkeypatch):
    expect(resources.memory(Setting(), str(tmp_path)), "skip")
    write_files(tmp_path, meminfo="MemTotal:  8388608 kB\nMemAvailable:  1048576 kB")
    monkeypatch.setattr(resources, "memory_limit", lambda: (None, ""))
    for nproc, status in ((4, "ok"), (8, "warn"), (32, "fail")):
        expect(resources.memory(Setting(nproc), str(tmp_path)), status, "1 GiB free of 8 GiB")
    write_files(tmp_path, **{"memory.current": 2 << 30, "memory.stat": f"inactive_file {100 << 20}"})
    monkeypatch.setattr(resources, "memory_limit", lambda: (2 << 30, str(tmp_path)))
    expect(resources.memory(Setting(), str(tmp_path)), "warn", "100 MiB free under a cgroup's", "--memory")


@pytest.fixture
def lower():
    before = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK)}
    yield lambda kind, soft: resource.setrlimit(kind, (soft, before[kind][1]))
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


@pytest.mark.parametrize(("limit", "status"), [(1024, "ok"), (512, "warn"), (200, "fail")])
def test_the_open_file_limit(lower, limit, status):
    lower(resource.RLIMIT_NOFILE, limit)
    expect(resources.open_files(Setting()), status, str(limit))


def add_port(sysfs, device, state, link_layer="InfiniBand", phys_state="2: Polling"):
    facts = {"state": f"1: {state}", "link_layer": link_layer, "phys_state": phys_state, "rate": "400 Gb/sec"}
    write_files(sysfs / "infiniband" / device / "ports/1", **facts)


def test_locked_memory_matters_only_with_rdma(lower, tmp_path):
    lower(resource.RLIMIT_MEMLOCK, 64 << 10)
    expect(resources.locked_memory(Setting(), str(tmp_path)), "ok", "64 KiB")
    add_port(tmp_path, "mlx5_0", "ACTIVE")
    expect(resources.locked_memory(Setting(), str(tmp_path)), "warn", "64 KiB", "ulimit")


def test_a_port_that_is_down_counts_when_it_should_be_up(tmp_path, monkeypatch):
    def result():
        return networking.infiniband(Setting(), str(tmp_path))

    for variable in ("NCCL_IB_HCA", "UCX_NET_DEVICES"):
        monkeypatch.delenv(variable, raising=False)
    expect(result(), "skip")
    add_port(tmp_path, "mlx5_0", "ACTIVE")
    add_port(tmp_path, "mlx5_1", "DOWN", link_layer="Ethernet")
    add_port(tmp_path, "mlx5_2", "DOWN", phys_state="3: Disabled")
    expect(result(), "ok", "1 of 3 ports active at 400 Gb/sec")
    add_port(tmp_path, "mlx5_3", "DOWN")
    expect(result(), "warn", "mlx5_3:1 is DOWN", "ibstat mlx5_3 1")
    add_port(tmp_path, "mlx5_3", "INIT")
    expect(result(), "warn", "mlx5_3:1 is INIT", "subnet manager")
    monkeypatch.setenv("NCCL_IB_HCA", "^mlx5_0,mlx5_1")
    expect(result(), "warn")
    monkeypatch.setenv("NCCL_IB_HCA", "=mlx5_0,mlx5_1")
    expect(result(), "fail", "mlx5_1:1 is DOWN")


@pytest.mark.parametrize(
    ("variable", "value", "device", "status"),
    [
        ("GLOO_SOCKET_IFNAME", "lo", "cpu", "ok"),
        ("GLOO_SOCKET_IFNAME", "lo,absent0", "cpu", "fail"),
        ("NCCL_SOCKET_IFNAME", "absent,l", "gpu", "ok"),
        ("NCCL_SOCKET_IFNAME", "^absent", "gpu", "ok"),
        ("NCCL_SOCKET_IFNAME", "=l", "gpu", "fail"),
        ("NCCL_SOCKET_IFNAME", "absent", "cpu", "warn"),
    ],
)
def test_a_variable_must_name_a_working_interface(monkeypatch, variable, value, device, status):
    monkeypatch.setenv(variable, value)
    expect(networking.interfaces(Setting(device=device)), status)


def test_so_must_one_in_nccls_file(monkeypatch, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=absent\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    expect(result := networking.interfaces(Setting(device="gpu")), "fail", "NCCL_SOCKET_IFNAME=absent")
    assert ".conf file" in result.fix


def test_the_advertised_address_must_be_on_an_interface():
    expect(networking.interfaces(Setting(address="127.0.0.1")), "ok", "is on lo")
    expect(networking.interfaces(Setting(address="127.0.1.1")), "ok")
    expect(networking.interfaces(Setting(address="203.0.113.9")), "warn", "203.0.113.9")


def test_room_in_shared_memory_and_on_disk(tmp_path):
    needs.root()
    command = ["unshare", "--mount", sys.executable, program("health/check_small_mounts.py"), tmp_path]
    lines = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.splitlines()
    tiny, dockers, ample, read_only = map(json.loads, lines)
    expect(tiny[0], "fail", "1 MiB free", "--shm-size")
    expect(tiny[1], "fail", "1 MiB free", "--log-dir")
    expect(dockers[2], "ok")
    expect(ample[2], "ok")
    for found, status in ((dockers, "warn"), (ample, "ok"), (read_only, "fail")):
        expect(found[0], status)
        expect(found[1], status)


def test_a_missing_temporary_folder_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    expect(storage.disk(Setting()), "warn", "absent", "TMPDIR")


def test_the_store_must_answer_and_accept_the_token(tmp_path):
    expect(networking.store(Setting()), "skip")
    expect(networking.store(Setting(store="ftp://x")), "fail", fix="tcp://")
    token = write_script(tmp_path, "right", "token")
    with Job("store", "serve", "--listen", "127.0.0.1:0", "--token-file", token) as server:
        server.expect("\n")
        url = server.stdout.split()[0]
        expect(networking.store(Setting(store=url, token="right")), "ok", "round trip")
        expect(networking.store(Setting(store=url, token="wrong")), "fail", "token", "--token-file")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        refused = networking.store(Setting(store=url, time_limit=0.3))
    expect(refused, "fail", "127.0.0.1", "start the store")
    assert "hunter2" not in repr(refused)


def test_a_faulty_gpu_is_named_with_its_fault(tmp_path):
    env = devices.nvidia(2, sources=(program("health/faulty_nvml.c"),))
    two, uuid = {"device": "gpu", "nproc": 2}, devices.gpu_uuid(1)
    cases = [
        (two, {"STAND_IN_FAULT": "0 5 1"}, "ok", "2 x Stand-in GPU, driver 580.1", ""),
        (two, {"STAND_IN_FAULT": "3"}, "fail", "gpu:1 has 3 uncorrected ECC errors", uuid),
        ({"device": "gpu"}, {"STAND_IN_FAULT": "3"}, "ok", "", ""),  # the job leaves that one alone
        (two, {"STAND_IN_FAULT": "0 64"}, "warn", "gpu:1 is throttled by overheating", uuid),
        (two, {"STAND_IN_FAULT": "0 0 40"}, "warn", "gpu:1 has 40 GiB of 80 GiB held", "nvidia-smi"),
        (two, {"STAND_IN_FAULT": "0 0 0 1"}, "warn", "a reset would remap", "--gpu-reset"),
        (two, {"STAND_IN_FAULT": "0 64 0 0 1"}, "fail", "cannot remap; gpu:1 is throttled", "replace"),
        (two, {"CUDA_VISIBLE_DEVICES": "0"}, "fail", "CUDA_VISIBLE_DEVICES=0) for 2 ranks", "--nproc 1"),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "skip", "no accelerator", ""),
        ({}, {"STAND_IN_NVML_ERROR": "9"}, "warn", "Driver Not Loaded", "driver"),
        (two, {"STAND_IN_NVML_ERROR": "9"}, "fail", "Driver Not Loaded", "driver"),
        ({}, {"STAND_IN_GPUS": "wl"}, "fail", "is lost", "dmesg"),
    ]
    found = results("accelerators.accelerators", [case[:2] for case in cases], env)
    for result, case in zip(found, cases, strict=True):
        expect(result, *case[2:])
    assert found[0]["versions"]["NVIDIA driver"] == "580.1"


def test_what_a_driver_does_not_report_is_said():
    (result,) = results("accelerators.accelerators", [({}, {})], devices.nvidia(1))
    expect(result, "ok", "does not report ECC errors, throttling, memory in use")


def test_the_bundled_mpi_must_not_shadow_the_sites(tmp_path):
    write_files(tmp_path / "lib", **{"libmpi.so.12": ""})
    site = {"MPI_HOME": str(tmp_path)}
    cases = [({}, {}), ({}, site), ({}, {**site, "MPI4PY_LIBMPI": "chosen"})]
    plain, shadowed, chosen = results("libraries.mpi", cases, {"PATH": os.path.dirname(sys.executable)})
    expect(plain, "ok", "libmpi.so")
    assert plain["versions"]["MPI"].startswith("MPICH ")
    expect(shadowed, "warn", "shadows", f"export MPI4PY_LIBMPI={tmp_path}/lib/libmpi.so.12")
    expect(chosen, "ok")
