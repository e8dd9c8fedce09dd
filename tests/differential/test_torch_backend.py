"""A script gives the same results on the "dlaunch" back end as on gloo under torchrun."""

from support import needs
from support.tools import TORCHRUN, same_results, script


def test_the_back_end_does_what_gloo_does():
    needs.package("torch")
    line = ["--standalone", "--nproc_per_node=3", script("torch_interfaces.py")]
    found = same_results(TORCHRUN, [*line, "gloo"], ours=[[*line, "dlaunch"]])
    assert "timeouts_can_be_caught 0 on 1: True" in found
