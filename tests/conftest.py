import contextlib
import os
import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

from dlaunch.collectives.device import cpu_notice
from dlaunch.collectives.device.inventory import take_inventory
from dlaunch.collectives.device.nvidia import NVIDIA
from support import needs
from support.devices import MASKS
from support.hosts import Cluster
from support.redis import PASSWORD, RedisServer
from support.slurm import Slurm

collect_ignore = ["programs", "differential/scripts"]

USERS_MASK = os.environ.get("CUDA_VISIBLE_DEVICES")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Skip the slow tier, unless tests are named.")


def pytest_configure(config):
    named = config.args_source == config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    needs.quick = config.option.quick and not named


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        needs.slow_tier("takes long")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Skips that share a place and a reason take one line of the summary, so give the slow tier one place."""
    report = yield
    if report.skipped and isinstance(report.longrepr, tuple) and "slow tier" in report.longrepr[2]:
        report.longrepr = (needs.__file__, 1, report.longrepr[2])
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    """Keep tests away from the user's own token, records, launcher settings and GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        if cpu_notice.none_visible(take_inventory(os.environ), os.environ):  # every job would say so
            patch.setenv("DEVICE", "cpu")
        for name in list(os.environ):
            if name.startswith(
                ("DLAUNCH_", "XDG_", "SLURM_", "PBS_", "LSB_", "PE_", "PET_", "PYTHONUNBUFFERED")
            ):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _jobs_get_default_signals():
    """After `&` or nohup, jobs would inherit ignored signals. A handler is not inherited."""
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(signum) == signal.SIG_IGN:
            signal.signal(signum, lambda *_: None)


@pytest.fixture(scope="module", autouse=True)
def _home_of_each_file(tmp_path_factory):
    """Files reach a worker in no fixed order, so none may find the token or records of another."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def no_device_settings(monkeypatch):
    """Masks would hide the stand-in devices."""
    for name in (*MASKS, "DEVICE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def gpus(monkeypatch):
    """The real ones, which other tests do not see."""
    monkeypatch.delenv("DEVICE", raising=False)
    if USERS_MASK is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", USERS_MASK)
    return NVIDIA.visible(os.environ) or pytest.skip("needs an accelerator: an NVIDIA GPU")


@pytest.fixture
def closed_port():
    """A port of 127.0.0.1 that refuses connections, and that only this test may go on to listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def make_cluster(tmp_path):
    """`make_cluster(3)` gives three pretend hosts, whose commands run in `tmp_path`."""
    with contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(Cluster(size, tmp_path))


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    """A cluster that the tests of one file share."""
    with Cluster(2, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _slurm_daemons(two_hosts):
    with Slurm(two_hosts) as slurm:
        yield slurm


@pytest.fixture
def slurm(_slurm_daemons):
    """A Slurm on `two_hosts`, with an empty queue."""
    yield _slurm_daemons
    _slurm_daemons.cancel_all()


@pytest.fixture
def redis(tmp_path):
    """A Redis on loopback, in which the test's jobs must leave nothing for ever."""
    with RedisServer(tmp_path, password=PASSWORD) as server:
        yield server
        assert server.keys_without_expiry() == []
