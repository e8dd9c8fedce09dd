"""All checks of a host together: they end on time, none is lost, and they believe no wrong number."""

import dataclasses
import os
import subprocess
import sys
import venv

import psutil
import pytest

from dlaunch.collectives.engines.ccl import nccl, nccl_api
from dlaunch.launcher import codec
from dlaunch.launcher.health.host import HostReport, Setting, examine
from support import devices, needs, stand_ins
from support.jobs import eventually, write_script
from support.programs import program

pytestmark = pytest.mark.usefixtures("no_device_settings")


def examined(env=None, *, quick=False, **setting):
    setting = Setting(environment={**os.environ, **(env or {})}, **{"time_limit": 90, **setting})
    report = examine("here", setting, quick=quick)
    assert codec.loads(HostReport, codec.dumps(report)) == report
    # Other tests may load this machine.
    report = dataclasses.replace(report, checks=[check for check in report.checks if check.name != "load"])
    return report, by_name(report)


def by_name(report):
    assert all(bool(check.fix) == (check.status in ("warn", "fail")) for check in report.checks), report
    return {check.name: check for check in report.checks}


def stand_in(folder, name, source):
    return devices.built(name, write_script(folder, source, f"{name}.c"))


def test_a_healthy_host_fails_nothing_and_keeps_no_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "raise SystemExit('a file of the user')", "statistics.py")
    report, checks = examined({"XDG_STATE_HOME": str(tmp_path / "state")}, device="cpu")
    assert [check for check in report.checks if check.status == "fail" or "not run" in check.detail] == []
    assert {checks[name].status for name in ("all-reduce", "compute", "python", "cpu")} == {"ok"}
    assert "on 2 ranks, by mpi" in checks["all-reduce"].detail
    assert report.compute > 0 and {"Python", "numpy", "MPI"} <= report.versions.keys()
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
def test_wrong_sums_name_the_rank_and_the_numbers(tmp_path):
    _, checks = examined(
        {"LD_PRELOAD": devices.built("spoiler.so", program("health/spoiler.c")) + "/spoiler.so"}
    )
    assert (checks["all-reduce"].status, checks["all-reduce"].detail) == (
        "fail",
        "rank 1 got 1 wrong of 1021 float32 sums from mpi: [1000] is 52, not 51",
    )


@pytest.mark.slow
def test_a_crash_or_a_missing_library_loses_no_other_check(tmp_path):
    crashing = "#include <stdlib.h>\n__attribute__((constructor)) void start(void) { abort(); }"
    write_script(tmp_path, "raise RuntimeError('unwell')", "psutil.py")
    env = {"LD_LIBRARY_PATH": stand_in(tmp_path, "libnvidia-ml.so.1", crashing), "PYTHONPATH": str(tmp_path)}
    _, checks = examined(env, quick=True, device="gpu")
    assert checks["accelerators"].status == "fail" and "SIGABRT" in checks["accelerators"].detail
    assert checks["interfaces"].status == "skip" and "unwell" in checks["interfaces"].detail
    assert checks["cpu"].status == "ok" and not {"all-reduce", "mpi", "compute"} & checks.keys()

    _, checks = examined({"MPI4PY_LIBMPI": str(tmp_path / "absent.so")})
    assert (checks["mpi"].status, checks["all-reduce"].status) == ("warn", "skip")


def test_a_python_that_cannot_start_is_a_failure():
    report, checks = examined({"PYTHONHOME": "/nonexistent"}, quick=True)
    assert checks["examination"].status == "fail"
    assert {check.status for check in report.checks[1:]} == {"skip"}


def test_the_checks_and_their_ranks_run_under_the_python_that_is_named(tmp_path):
    other = tmp_path / "environment"
    other.symlink_to(sys.prefix)
    wrapper = write_script(tmp_path, f'#!/bin/sh\n{other}/bin/python "$@"\nexit $?\n', "wrapper")
    os.chmod(wrapper, 0o755)
    log = tmp_path / "pythons"
    note = f"import sys; open({str(log)!r}, 'a', buffering=1).write(sys.executable + '\\n')"
    write_script(tmp_path, note, "sitecustomize.py")
    _, checks = examined({"PYTHONPATH": str(tmp_path)}, python=str(wrapper))
    assert f"at {other}/bin/python," in checks["python"].detail
    assert checks["all-reduce"].status == "ok"
    pythons = log.read_text().split()
    assert len(pythons) > 1 and set(pythons) == {f"{other}/bin/python"}


@pytest.mark.parametrize(
    ("name", "last_line"), [("python", "No module named 'dlaunch'"), ("absent", "No such file or directory")]
)
def test_a_named_python_that_cannot_run_dlaunch_is_one_failure(tmp_path, name, last_line):
    venv.create(tmp_path, symlinks=True)
    python = str(tmp_path / "bin" / name)
    report, _ = examined({"PYTHONPATH": ""}, python=python)
    (failure,) = [check for check in report.checks if check.status != "skip"]
    assert failure.status == "fail" and python in failure.detail and failure.detail.endswith(last_line)
    assert failure.fix == "Check that the ranks' Python can import dlaunch"


@pytest.mark.slow
def test_whatever_hangs_is_a_finding_and_is_killed(tmp_path):
    needs.root()
    hanging = "#include <unistd.h>\n__attribute__((constructor)) void start(void) { for (;;) pause(); }"
    write_script(tmp_path, "nameserver 127.0.0.1\noptions timeout:30\n", "resolv.conf")
    script = program("health/examine_with_silent_resolver.py")
    setup = f'{needs.program("ip")} link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    command = ["unshare", "--mount", "--net", "--uts", "sh", "-c", setup, "sh", sys.executable, script]
    folder = stand_in(tmp_path, "libnvidia-ml.so.1", hanging)
    env = {**os.environ, "LD_LIBRARY_PATH": folder}
    done = subprocess.run(command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, check=True, timeout=60)
    checks = by_name(codec.loads(HostReport, done.stdout))
    assert checks["accelerators"].status == "fail" and "hangs" in checks["accelerators"].detail
    assert checks["name-resolution"].status == "warn" and "/etc/hosts" in checks["name-resolution"].fix
    assert checks["compute"].status == checks["all-reduce"].status == "skip"
    assert checks["cpu"].status == "ok"
    eventually(lambda: not any(one.info["cwd"] == str(tmp_path) for one in psutil.process_iter(["cwd"])))


@pytest.mark.slow
def test_the_all_reduce_on_devices_goes_through_their_library(tmp_path):
    env = stand_ins.kunlunxin(2) | {"XDG_CACHE_HOME": str(tmp_path)}
    _, checks = examined({**env, "DLAUNCH_BKCL_LIBRARY": str(tmp_path)}, device="xpu", nproc=2)
    assert (checks["device-library"].status, checks["all-reduce"].status) == ("warn", "skip")
    assert "libbkcl.so" in checks["all-reduce"].detail

    _, checks = examined(env, device="xpu", nproc=2)
    assert checks["all-reduce"].detail.endswith("on 2 ranks, by bkcl in xpu memory, and over shared memory")
    assert {checks[name].status for name in ("accelerators", "device-library", "all-reduce")} == {"ok"}


@pytest.mark.slow
def test_a_gpu_that_miscounts_and_an_nccl_that_adds_nothing_are_found(tmp_path):
    idle = "int ncclGetVersion(int *code) { return *code = 23000, 0; }\n" + "".join(
        f"long nccl{name}() {{ return 0; }}\n"
        for name in (*nccl.SIGNATURES, *nccl_api.TEXT_SIGNATURES, "CommInitRankScalable")
        if name != "GetVersion"
    )
    env = devices.nvidia(2) | {nccl.SEARCH.variable: stand_in(tmp_path, nccl.SEARCH.file, idle)}
    driver = devices.built("libcuda.so.1", devices.DRIVERS / "cuda.c", program("health/miscounting_cuda.c"))
    env |= {"LD_LIBRARY_PATH": f"{driver}:{env['LD_LIBRARY_PATH']}", "STAND_IN_MISCOUNTS": "1"}
    report, checks = examined(env, device="gpu", nproc=2)
    assert report.versions["NCCL"] == "2.30.0"
    assert checks["compute"].status == checks["all-reduce"].status == "fail"
    assert checks["compute"].detail == "gpu:1: 1 thread came to a wrong number"
    assert "rank 0 got 3 wrong of 3 float32 sums from nccl: [0] is 1, not 3" in checks["all-reduce"].detail


def test_on_a_real_gpu(gpus):
    report, checks = examined(device="gpu", nproc=len(gpus))
    assert {checks[name].status for name in ("compute", "device-library", "all-reduce")} == {"ok"}, report
    assert "by nccl in gpu memory" in checks["all-reduce"].detail and "NVIDIA driver" in report.versions
