"""The real oneCCL, on host memory, which torch takes for that of a stand-in driver's XPUs."""

import ctypes
import json
import re
import subprocess
from pathlib import Path

import pytest

from dlaunch.collectives.engines.ccl import oneccl
from dlaunch.collectives.engines.ccl.loader import load_with_siblings, path_of
from support import headers, needs, stand_ins
from support.jobs import ROOT, run

pytestmark = pytest.mark.usefixtures("no_device_settings")

PROGRAMS = Path(__file__).parent / "programs"
FLAG = "FLAGS_dynamic_static_unified_comm"


def launch(ranks, *program, **variables):
    env = stand_ins.intel(ranks)
    env["PYTHONPATH"] += f":{ROOT / 'src'}"
    env |= {"CCL_PLUGIN": oneccl.HOST_PLUGIN, "FI_PROVIDER": "tcp", **variables}
    env |= {"CCL_KVS_IFACE": "lo", "FI_TCP_IFACE": "lo"}
    options = ["--nproc", ranks, "--device", "xpu", "--python", needs.side_python("oneccl")]
    return run(*options, *program, env=env, timeout=280)


def test_constants_and_signatures_are_the_headers(tmp_path):
    include = Path(needs.side_python("oneccl")).parents[1] / "include"

    def compiles(facts):
        source = headers.asserting(tmp_path, "oneapi/ccl.h", facts)
        command = [needs.program("c++"), "-std=c++17", "-fsyntax-only", f"-I{include}", source]
        return subprocess.run(command, timeout=60).returncode == 0

    facts = [f"onecclNotImplemented == {oneccl.NOT_IMPLEMENTED}", "ONECCL_VERSION(2021, 17, 3) == 20211703"]
    assert compiles([*facts, *headers.facts_of(oneccl, "oneccl")])
    comm, _, *rest = oneccl.SIGNATURES["CommInitRank"]
    assert not compiles([headers.declared("onecclCommInitRank", ctypes.c_int, comm, ctypes.c_int, *rest)])


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("unified", "programs"), [("1", ["suite"]), ("0", ["on_device", "at_size"])])
def test_the_suite_passes_on_the_real_library(tmp_path, unified, programs):
    job = launch(3, PROGRAMS / "on_stand_in.py", tmp_path, "torch", "oneccl", *programs, **{FLAG: unified})
    for name in programs:
        checks = re.findall(r"^def (check_\w+)", (PROGRAMS / f"{name}.py").read_text(), re.M)
        assert [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}.*")] == [checks] * 3
    assert job.stdout.count("all done") == 3


def test_what_would_crash_or_do_nothing_is_refused_and_the_users_settings_stand():
    script = PROGRAMS / "oneccl_refusals.py"
    assert (
        "oneCCL 2022.1.0 0 torchrun"
        in launch(1, script, CCL_PROCESS_LAUNCHER="torchrun", STAND_IN_PACKAGES="").stdout
    )


def test_a_plugin_finds_what_it_needs_beside_it_without_the_loader_path(tmp_path):
    def build(name, source, *needed):
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, *needed, "-x", "c", "-"]
        command = [needs.program("cc"), "-Wl,--no-as-needed", *flags]
        subprocess.run(command, input=source, text=True, cwd=tmp_path, check=True)

    build("libleaf.so.5", "int leaf(void) { return 5; }")
    build("libbranch.so", "int leaf(void); int branch(void) { return 2 * leaf(); }", "libleaf.so.5")
    build("libplugin.so", "int branch(void); int plugin(void) { return branch() + 1; }", "libbranch.so")
    leaf = (tmp_path / "libleaf.so.5").rename(tmp_path / "elsewhere")
    with pytest.raises(OSError, match=r"libleaf\.so\.5"):
        load_with_siblings(tmp_path / "libplugin.so")
    leaf.rename(tmp_path / "libleaf.so.5")
    assert load_with_siblings(tmp_path / "libplugin.so").plugin() == 11
    assert path_of(ctypes.CDLL("libbranch.so")) == tmp_path / "libbranch.so"
