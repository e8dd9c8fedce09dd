"""Node 0 names loopback, and the other its real address."""

from support import needs
from support.tools import TORCHRUN, same_results, script


def test_node_0_may_name_loopback(make_cluster):
    needs.package("torch")
    hosts = make_cluster(2).hosts
    lines = [
        ["--nnodes=2", f"--node_rank={rank}", f"--master_addr={address}", script("master_address.py")]
        for rank, address in enumerate(("127.0.0.1", hosts[0].address))
    ]
    assert same_results(TORCHRUN, *lines, hosts=hosts) == ["0 127.0.0.1:29500 2", "1 10.77.0.1:29500 2"]
