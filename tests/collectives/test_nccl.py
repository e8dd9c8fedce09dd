"""NCCL without a GPU: the real library and header as far as they go, and a stand-in for several ranks."""

import contextlib
import ctypes
import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dlaunch.collectives.bootstrap.unified import id_makers
from dlaunch.collectives.engines.ccl import nccl
from dlaunch.collectives.engines.ccl.loader import open_library
from dlaunch.collectives.errors import CommunicationError
from support import devices, headers, needs, stand_ins
from support.jobs import Job, eventually, run

pytestmark = pytest.mark.usefixtures("no_device_settings")

PROGRAMS = Path(__file__).parent / "programs"
FLAG = "FLAGS_dynamic_static_unified_comm"


def compile_with_header(source):
    command = [needs.program("c++"), *stand_ins.nccl_includes(), "-std=c++17", "-fsyntax-only", source]
    subprocess.run(command, check=True, timeout=60)


@pytest.fixture
def stand_in():
    return stand_ins.nvidia(5)


def test_constants_and_signatures_are_the_headers(tmp_path):
    facts = [*headers.facts_of(nccl, "nccl"), f"ncclInProgress == {nccl.IN_PROGRESS}"]
    facts.append(headers.declared("ncclCommInitRankScalable", ctypes.c_int, *nccl.SCALABLE_SIGNATURE))
    compile_with_header(headers.asserting(tmp_path, "nccl.h", facts))
    wrong = headers.declared("ncclCommAbort", ctypes.c_int, ctypes.c_size_t)
    source = headers.asserting(tmp_path, "nccl.h", [wrong])
    with pytest.raises(subprocess.CalledProcessError):
        compile_with_header(source)


def test_the_real_library_shares_an_id_either_way_and_says_that_there_is_no_device():
    job = PROGRAMS / "nccl_without_device.py"
    needs.package("nvidia.nccl")
    env = devices.nvidia(2) | stand_ins.cores("gpu", 2) | {"NCCL_SOCKET_IFNAME": "lo"}
    version = importlib.metadata.version("nvidia-nccl-cu12")
    assert run("--nproc", 2, job, env=env).stdout.count(f"NCCL {version} [128, 128, 256]") == 2


@pytest.mark.parametrize(
    ("ranks", "unified", "framework"),
    [(3, "1", "cupy"), (4, "0", "cupy"), (1, "1", "cupy"), (2, "1", "torch"), (2, "0", "paddle")],
    ids=["3-unified", "4-legacy", "alone", "torch", "paddle"],
)
def test_the_suite_passes_on_the_stand_in(stand_in, tmp_path, ranks, unified, framework):
    if framework != "cupy":
        needs.package(framework)
    program = PROGRAMS / "on_stand_in.py", tmp_path, framework, "nccl", "suite", "on_device"
    run("--nproc", ranks, *program, env=stand_in | {FLAG: unified})
    for name in ("suite", "on_device"):
        checks = re.findall(r"^def (check_\w+)", (PROGRAMS / f"{name}.py").read_text(), re.M)
        assert [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}.*")] == [checks] * ranks


def test_the_suite_passes_where_calls_return_before_they_are_queued(stand_in, tmp_path):
    (settings := tmp_path / "nccl.conf").write_text("NCCL_COMM_BLOCKING=0\n")
    env = stand_in | {"NCCL_CONF_FILE": str(settings)}
    job = run("--nproc", 2, PROGRAMS / "on_stand_in.py", tmp_path, "cupy", "nccl", "suite", env=env)
    assert job.stdout.count("all done") == 2
    assert "2 ids" in run("--nproc", 4, PROGRAMS / "nccl_several_ids.py", "none", env=env).stderr
    settings.write_text("NCCL_COMM_ID=127.0.0.1:1\n")
    assert "2 ids" not in run("--nproc", 4, PROGRAMS / "nccl_several_ids.py", "none", env=env).stderr


def test_a_large_group_has_several_ids_unless_a_member_cannot_use_them(stand_in):
    done = run("--nproc", 5, PROGRAMS / "nccl_several_ids.py", 4, env=stand_in)
    assert re.findall("stand-in: (.*)", done.stderr) == ["2 ids for 3 ranks"] * 3


def test_each_id_is_made_by_the_first_rank_of_those_that_meet_at_it():
    assert id_makers(10, 3) == [0, 4, 7]  # NCCL's firstRankFromRoot
    assert id_makers(100_000, 782)[-2:] == [99_746, 99_873]


def test_failures_carry_the_librarys_words_and_abort(stand_in, tmp_path):
    job = PROGRAMS / "nccl_failures.py"
    done = run("--nproc", 2, job, env=stand_in | {"STAND_IN_BROKEN": str(tmp_path / "broken")})
    assert done.stderr.count("stand-in: aborted") == 4


def test_an_asynchronous_error_that_no_call_meets_ends_the_job(stand_in, tmp_path):
    job = PROGRAMS / "nccl_async_error.py"
    done = run("--nproc", 2, job, env=stand_in | {"STAND_IN_BROKEN": str(tmp_path / "broken")}, expect=1)
    assert re.search("queued on the device failed; NCCL .* says: remote error", done.stderr)


def test_connecting_in_the_first_call_has_the_deadline(stand_in):
    done = run("--nproc", 2, PROGRAMS / "nccl_unreachable.py", env=stand_in, expect=1)
    assert "did not connect a group of 2 ranks in 0.1 s in its first call, all_reduce" in done.stderr


def test_graphs_that_hold_calls_hold_up_neither_close_nor_the_exit(stand_in):
    needs.package("torch")
    done = run("--nproc", 2, PROGRAMS / "nccl_graphs.py", env=stand_in)
    assert done.stdout.count("past the close") == done.stderr.count("delete such graphs first") == 2


@pytest.mark.parametrize(
    ("ending", "status", "words", "destroys"),
    [
        ("returns", 0, "", True),
        ("raises", 1, "ValueError: the script's own", False),
        ("exits", 3, "It waits for the node's other ranks", True),
        ("endless", 1, "has not finished 0.1 s after the script's end", False),
        ("faulty", 1, "dlaunch: CUDA's cuCtxSynchronize failed", False),
    ],
)
def test_a_rank_ends_with_the_right_status_though_no_launcher_ends_it(
    stand_in, closed_port, ending, status, words, destroys
):
    env = stand_in | {"NCCL_DEBUG": "INFO", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(closed_port)}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with contextlib.ExitStack() as stack:
        _, last = (
            stack.enter_context(
                Job(
                    PROGRAMS / "nccl_endings.py",
                    ending,
                    command=[sys.executable],
                    env=env | {"RANK": rank, "LOCAL_RANK": rank},
                )
            )
            for rank in "01"
        )
        assert last.wait(60) == status, last.output
    assert words in last.stderr and ("stand-in: destroying" in last.stderr) == destroys
    assert status or "dlaunch:" not in last.stderr


def test_a_refusal_raises_on_all_or_ends_the_rank_that_has_queued_the_call(stand_in):
    done = run("--nproc", 2, PROGRAMS / "device_refusals.py", env=stand_in, expect=1)
    assert done.stdout.count("in step") == 2, done.output
    assert "a sum" not in done.stdout
    assert "rank 1 refused a collective that this rank has queued" in done.stderr


def test_a_rank_that_waits_for_the_device_counts_as_waiting_in_a_collective(stand_in):
    """It only warns, since on a busy machine the start may count as a stall too."""
    with Job("--nproc", 3, "--stall-warn", 1, PROGRAMS / "nccl_stall.py", env=stand_in) as job:
        report = r"rank 1 on .*nccl_stall\.py.*ranks 0, 2 .*a collective on the device"
        eventually(lambda: re.search(report, job.stderr), 60, lambda: job.output)


def test_without_a_library_device_memory_is_an_error_and_host_memory_works(stand_in):
    job = PROGRAMS / "nccl_absent.py"
    assert (
        run("--nproc", 2, job, env=stand_in | {nccl.SEARCH.variable: "/absent"}).stdout.count("sum [2.]") == 2
    )


def test_an_old_or_foreign_library_is_refused(monkeypatch):
    monkeypatch.setenv(nccl.SEARCH.variable, str(stand_ins.nccl().parent))
    monkeypatch.setenv("STAND_IN_NCCL_VERSION", "2708")
    with pytest.raises(CommunicationError, match=r"is NCCL 2\.7\.8, and dlaunch needs 2\.13\.0"):
        nccl.load()
    monkeypatch.setenv(nccl.SEARCH.variable, "libm.so.6")
    with pytest.raises(CommunicationError, match="has no ncclGetVersion"):
        nccl.load()


def test_a_library_is_found_in_a_wheel_or_on_the_loader_path(tmp_path, monkeypatch):
    where = nccl.SEARCH._replace(file="libelsewhere.so")
    with pytest.raises(CommunicationError, match=r"pip install nvidia-nccl.*DLAUNCH_NCCL_LIBRARY"):
        open_library(where)
    copy = tmp_path / "nvidia/nccl/lib" / where.file
    copy.parent.mkdir(parents=True)
    copy.write_bytes(stand_ins.nccl().read_bytes())
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert open_library(where)._name == str(copy)
    assert open_library(where._replace(file="libm.so.6"))._name == "libm.so.6"
