"""A default of ours never replaces what a library's own file sets."""

import os
import pwd
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dlaunch.collectives import network
from support import needs
from support.jobs import run, write_script


@pytest.fixture
def defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(network, "rdma_ports", dict)
    (tmp_path / "lib").mkdir()

    def with_file(path, text, address="127.0.0.1", **env):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        return network.interface_variables(address, {"HOME": str(tmp_path / "home"), **env})

    return with_file


@pytest.mark.parametrize(
    ("path", "env"), [("home/.nccl.conf", {}), ("home/.rccl.conf", {}), ("own", {"NCCL_CONF_FILE": "own"})]
)
def test_nccls_interface_and_family_are_left_to_its_file(defaults, monkeypatch, path, env):
    monkeypatch.setattr(network, "interface_addresses", lambda: {"lo": ["::1"]})
    ours = defaults(path, "# NCCL_SOCKET_IFNAME=old\nNCCL_DEBUG=WARN\n", "::1", **env)
    assert (ours["NCCL_SOCKET_IFNAME"], ours["NCCL_SOCKET_FAMILY"]) == ("lo", "AF_INET6")
    ours = defaults(path, "GLOO_SOCKET_IFNAME=unread\r\nNCCL_SOCKET_IFNAME==ib0\r\n", "::1", **env)
    assert not [name for name in ours if name.startswith("NCCL_")] and ours["GLOO_SOCKET_IFNAME"] == "lo"


def test_the_accounts_home_counts_though_the_variable_names_another(defaults, monkeypatch, tmp_path):
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path / "account"))
    assert "NCCL_SOCKET_IFNAME" not in defaults("account/.nccl.conf", "NCCL_SOCKET_IFNAME=ib0")


def test_a_named_file_replaces_that_in_the_home(defaults):
    ours = defaults("home/.nccl.conf", "NCCL_SOCKET_IFNAME=ib0", NCCL_CONF_FILE="absent")
    assert ours["NCCL_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize(
    ("path", "variable", "env"),
    [
        ("ucx.conf", "UCX_NET_DEVICES", {}),
        ("home/ucx.conf", "UCX_NET_DEVICES", {}),
        ("own/ucx.conf", "UCX_NET_DEVICES", {"UCX_CONFIG_DIR": "own"}),
        ("etc/ucx/ucx.conf", "UCX_NET_DEVICES", {"LD_LIBRARY_PATH": "lib"}),
        ("etc/libfabric.conf", "FI_TCP_IFACE", {"LD_LIBRARY_PATH": "lib"}),
    ],
)
def test_what_ucxs_and_libfabrics_files_set_is_handed_on(defaults, path, variable, env):
    assert defaults(path, f"{variable} = eth7\n", **env)[variable] == "eth7"
    assert variable not in defaults(path, f"{variable} = eth7\n", **env, **{variable: "eth8"})


def test_the_real_nccl_reads_its_file_only_where_we_set_nothing(defaults, tmp_path):
    needs.package("nvidia.nccl")
    source = "from dlaunch.collectives.engines.ccl import nccl; nccl.load().make_id()"
    env = {"HOME": str(tmp_path / "home"), "NCCL_DEBUG": "INFO"}
    env |= defaults("home/.nccl.conf", "NCCL_SOCKET_IFNAME=lo,sites_own\n")
    done = subprocess.run([sys.executable, "-c", source], env=env, capture_output=True, text=True, timeout=60)
    assert "NCCL_SOCKET_IFNAME set by environment to lo,sites_own" in done.stdout, done.stdout + done.stderr


def test_ucxs_transports_are_left_to_its_file(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    source = "import os, numpy\nfrom mpi4py import MPI\nprint(os.environ.get('UCX_TLS'))"
    command = "--nproc", 2, "--no-prefix", write_script(tmp_path, source)
    assert network.has_fabric() or run(*command).stdout.split() == ["^posix"] * 2
    (tmp_path / "ucx.conf").write_text("UCX_TLS=self,sysv\n")
    assert run(*command).stdout.split() == ["None"] * 2
