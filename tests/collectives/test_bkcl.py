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
from support import devices, needs
from support.jobs import run

pytestmark = pytest.mark.usefixtures("no_device_settings")

PROGRAMS, STANDINS = (Path(__file__).parent / name for name in ("programs", "standins"))
FLAG = "FLAGS_dynamic_static_unified_comm"
HEADER = (STANDINS / "bkcl.h").read_text()


@pytest.fixture(scope="module")
def runtime():
    return devices.built("libxpurt.so", devices.DRIVERS / "xpurt.c", STANDINS / "xpu_memory.c")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Laid out as the vendor's archive is: so/libbkcl.so beside include/xpu/bkcl.h."""
    site = tmp_path_factory.mktemp("a site")
    for folder in ("so", "include/xpu"):
        (site / folder).mkdir(parents=True)
    shutil.copy(STANDINS / "bkcl.h", site / "include/xpu")
    path = site / "so/libbkcl.so"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libbkcl.so", "-o", path]
    subprocess.run([needs.program("c++"), *flags, STANDINS / "bkcl.cpp", "-ldl"], check=True)
    ctypes.CDLL(str(path))  # an adapter asks for it by name
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path / "cache/dlaunch"


@pytest.fixture
def launch(library, runtime, cache):
    def launch(ranks, *program, expect=0, **variables):
        env = {"LD_LIBRARY_PATH": f"{runtime}:{library.parent}", "STAND_IN_XPUS": str(ranks)}
        env |= {"PYTHONPATH": str(PROGRAMS), **variables}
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


@pytest.mark.parametrize(("ranks", "unified"), [(3, "1"), (4, "0")])
def test_the_suite_passes_on_the_stand_in(launch, tmp_path, ranks, unified):
    launch(ranks, PROGRAMS / "on_xpu.py", tmp_path, "bkcl", "suite", "on_device", **{FLAG: unified})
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
        job = launch(ranks, PROGRAMS / "on_xpu.py", tmp_path, "bkcl", CXX=compiler)
        assert job.stdout.count("all done") == ranks
        assert [path.suffix for path in cache.iterdir() if path.name != "imports"] == [".so"]
        assert len(log.read_text()) == 8


def test_a_cpu_job_loads_no_vendors_library_though_they_are_there(library, runtime):
    script = PROGRAMS / "loaded_libraries.py"
    env = {"LD_LIBRARY_PATH": f"{runtime}:{library.parent}", "STAND_IN_XPUS": "2", "DEVICE": "cpu"}
    assert run("--nproc", 2, script, env=env).stdout.count("mpi [2.] [] []") == 2


def test_a_library_that_is_wrong_idle_or_refusing_is_not_trusted(launch):
    script = PROGRAMS / "bkcl_faults.py"
    assert launch(3, script).stdout.count("sum [3.]") == 3


@pytest.mark.slow
def test_the_header_of_another_release_is_found_out(launch, use_header, tmp_path):
    use_header(f"#define STAND_IN_OLD\n{HEADER}")
    job = launch(2, PROGRAMS / "on_xpu.py", tmp_path, "bkcl", expect=1)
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
