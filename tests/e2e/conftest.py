import pytest

from support.hosts import Cluster
from support.redis import PASSWORD, RedisServer
from support.slurm import Slurm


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
