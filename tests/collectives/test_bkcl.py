"""BKCL, on a stand-in header and library whose values are odd."""

import ctypes
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dlaunch.collectives.engines.ccl import bkcl, bkcl_build
from dlaunch.collectives.errors import CommunicationError
from support import needs, stand_ins
from support.jobs import run

pytestmark = pytest.mark.usefixtures("no_device_settings")

PROGRAMS = Path(__file__).parent / "programs"
FLAG = "FLAGS_dynamic_static_unified_comm"
HEADER = (stand_ins.LIBRARIES / "bkcl.h").read_text()
# An all-reduce on an address, as the check of a host makes it: it needs no Paddle, which is slow to import.
WITHOUT_PADDLE = PROGRAMS / "bkcl_without_paddle.py"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Laid out as the vendor's archive is: so/libbkcl.so beside include/xpu/bkcl.h."""
    site = tmp_path_factory.mktemp("a site")
    shutil.copytree(stand_ins.paddle_wheel() / "paddle/include", site / "include")
    (site / "so").mkdir()
    path = site / "so/libbkcl.so"
    # In this process there is no runtime, or later tests would find XPUs.
    command = [needs.program("c++"), "-shared", "-fPIC", "-Wl,-soname,libbkcl.so", "-o", path]
    (no_runtime := site / "no_runtime.cpp").write_text(
        'extern "C" int xpu_current_device(int *) { return 1; }'
    )
    subprocess.run([*command, stand_ins.LIBRARIES / "bkcl.cpp", no_runtime], check=True)
    ctypes.CDLL(str(path))  # an adapter asks for it by name
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path / "cache/dlaunch"


@pytest.fixture
def launch(cache):
    def launch(ranks, *program, expect=0, **variables):
        env = stand_ins.kunlunxin(ranks) | variables
        return run("--nproc", ranks, "--device", "xpu", *program, env=env, expect=expect)

    return launch


@pytest.fixture
def use_header(tmp_path, monkeypatch):
    def use(text):
        (tmp_path / "bkcl.h").write_text(text)
        monkeypatch.setenv(bkcl_build.INCLUDE_VARIABLE, str(tmp_path))

    return use


def program(path, source):
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(("ranks", "unified"), [(3, "1"), (2, "0")])
def test_the_suite_passes_on_the_stand_in(launch, tmp_path, ranks, unified):
    needs.package("paddle")
    job = launch(
        ranks,
        PROGRAMS / "on_stand_in.py",
        tmp_path,
        "paddle",
        "bkcl",
        "suite",
        "on_device",
        **{FLAG: unified},
    )
    assert job.stdout.count("all done, with libbkcl.so libxpurt.so.2\n") == ranks
    for name in ("suite", "on_device"):
        checks = re.findall(r"^def (check_\w+)", (PROGRAMS / f"{name}.py").read_text(), re.M)
        assert [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}.*.json")] == [checks] * ranks


@pytest.mark.slow
def test_ranks_that_race_for_an_empty_cache_leave_one_adapter_for_the_next_job(launch, cache, tmp_path):
    # No compiler ends before all eight have done their work, so that they publish together.
    log = tmp_path / "compilations"
    compiler = program(
        tmp_path / "compiler",
        f'c++ "$@" || exit; echo >>{log}; until [ $(wc -l <{log}) -ge 8 ]; do sleep 0.05; done',
    )
    for ranks in (8, 2):
        job = launch(ranks, WITHOUT_PADDLE, CXX=compiler)
        assert job.stdout.count("all done") == ranks
        assert [path.suffix for path in cache.iterdir() if path.name != "imports"] == [".so"]
        assert len(log.read_text()) == 8


def test_the_runtime_and_bkcl_are_found_on_the_loader_path_by_their_sonames_alone(launch, tmp_path):
    wheel = stand_ins.paddle_wheel() / "paddle"
    shutil.copytree(wheel, site := tmp_path / "site", ignore=shutil.ignore_patterns("libxpurt.so"))
    job = launch(2, WITHOUT_PADDLE, PYTHONPATH="", LD_LIBRARY_PATH=str(site / "libs"))
    assert job.stdout.count("all done") == 2


def test_a_cpu_job_loads_no_vendors_library_though_they_are_there():
    script = PROGRAMS / "loaded_libraries.py"
    env = stand_ins.kunlunxin(2) | {"DEVICE": "cpu"}
    assert run("--nproc", 2, script, env=env).stdout.count("mpi [2.] [] []") == 2


def test_a_library_that_is_wrong_idle_or_refusing_is_not_trusted_and_one_that_fails_is_aborted(launch):
    needs.package("paddle")
    script = PROGRAMS / "bkcl_faults.py"
    job = launch(3, script)
    assert (job.stdout.count("sum [3.]"), job.stderr.count("stand-in: aborted")) == (3, 2)


@pytest.mark.slow
def test_the_header_of_another_release_is_found_out(launch, use_header, tmp_path):
    use_header(f"#define STAND_IN_OLD\n{HEADER}")
    job = launch(2, WITHOUT_PADDLE, expect=1)
    assert re.search("the float32 min has the bytes .* another release; set DLAUNCH_BKCL_INCLUDE", job.stderr)


def test_the_values_follow_the_header_and_what_it_includes(library, cache, use_header, tmp_path):
    use_header(f'#include "release.h"\n{HEADER}')
    (tmp_path / "release.h").write_text("")
    vendor = bkcl.BKCL(library, None)
    assert (vendor.dtypes["float32"], vendor.dtypes["bfloat16"], vendor.ops["min"]) == (-2, 8, 0)
    assert len(vendor.make_id()) == 203
    with pytest.raises(CommunicationError, match=r"has 128 bytes, and this node's bkcl\.h expects 203"):
        vendor.connect(bytes(128), 0, 1, 0)

    (tmp_path / "release.h").write_text("#define STAND_IN_OLD\n")
    vendor = bkcl.BKCL(library, None)
    assert "bfloat16" not in vendor.dtypes and vendor.ops["min"] == 2
    assert len(list(cache.iterdir())) == 2


def test_a_cache_that_is_damaged_or_open_to_others_is_not_used(library, cache):
    header, folders = bkcl_build.find_header(library)
    entry = bkcl_build.private_cache() / f"bkcl-{bkcl_build.cache_key(header, folders, library)}.so"
    entry.write_text("damaged")
    assert bkcl.BKCL(library, None).ops["sum"] == 13
    entry.unlink()
    cache.chmod(0o777)
    assert bkcl.BKCL(library, None).ops["sum"] == 13
    assert not os.listdir(cache)


def test_each_reason_for_no_adapter_names_its_remedy(library, cache, use_header, tmp_path, monkeypatch):
    def refused(pattern):
        with pytest.raises(CommunicationError, match=re.compile(pattern, re.S)):
            bkcl_build.load_adapter(library)

    monkeypatch.setenv(bkcl_build.INCLUDE_VARIABLE, str(tmp_path))
    refused("no bkcl.h or xpu/bkcl.h in .*; set DLAUNCH_BKCL_INCLUDE")
    use_header(HEADER.replace("BKCL_PRODUCT", "BKCL_MUL"))
    refused("cannot compile the BKCL adapter.*BKCL_PRODUCT")
    use_header(f'extern "C" {{\n{HEADER}\n}}')
    refused("of one release.*undefined reference")
    monkeypatch.setenv("PATH", str(tmp_path))
    refused("needs a C.. compiler.*install g.., or set CXX")
    monkeypatch.setenv("CXX", "absent --flag")
    refused("there is no absent;")
    assert not os.listdir(cache)
