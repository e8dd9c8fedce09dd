"""torchrun's command lines give the same results under dlaunch."""

from support import needs
from support.tools import TORCHRUN, same_results, script


def test_ranks_get_the_same_places_and_arguments():
    needs.package("torch")
    line = ["--standalone", "--nproc_per_node=2", script("all_reduce.py"), "--lr", "a b"]
    assert same_results(TORCHRUN, line) == [f"{n} {n} 0 2 sum 3 ['--lr', 'a b']" for n in (0, 1)]
