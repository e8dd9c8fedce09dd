"""The plan of --bind, on machines that we do not have."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.collectives.engines.shm.attach import running_at_once
from dlaunch.launcher.binding import crowding, plan
from dlaunch.launcher.binding.topology import UNKNOWN, NumaNode, Topology, describe_cpus, parse_list
from support import sysfs


def machine(*sizes, smt=False, quota=None, **first):
    """With so many usable cores on each NUMA node. A sibling's number is 100 higher."""
    nodes, start = {}, 0
    for number, size in enumerate(sizes):
        cores = tuple((cpu, cpu + 100) if smt else (cpu,) for cpu in range(start, start + size))
        distances = {other: 10 + 6 * abs(number - other) for other in range(len(sizes))}
        nodes[number] = NumaNode(cores, distances=distances, **({} if number else first))
        start += size
    return Topology(nodes, quota)


CPU = None
# The machine, the mode and each rank's accelerator; then CPUs@memory, CPUs for each, and a warning.
PLANS = {
    "near": (machine(4, 4), "numa", [1, 1, 0, 0], "4-7@1 4-7@1 0-3@0 0-3@0", 2, ""),
    "near and apart": (machine(4, 4), "cores", [1, 0, 1, 0], "4-5@1 0-1@0 6-7@1 2-3@0", 2, ""),
    "siblings": (machine(3, smt=True), "cores", [0, 0], "0-1,100-101@0 2,102@0", 2, ""),
    "one accelerator": (machine(4, 4), "cores", [1], "4-7@1", 4, ""),
    "no straddling": (machine(6, 6), "cores", [CPU] * 3, "0-2@0 3-5@0 6-11@1", 3, ""),
    "by size": (machine(2, 6), "numa", [CPU] * 4, "0-1@0 2-7@1 2-7@1 2-7@1", 2, ""),
    "few ranks": (machine(2, 2, 2, 2), "numa", [CPU] * 2, "0-3 4-7", 4, ""),
    "one rank": (machine(2, 2), "cores", [CPU], "0-3", 4, ""),
    "a role on the CPU": (machine(4, 4), "cores", [CPU, 0, 0, CPU], "4-5@1 0-1@0 2-3@0 6-7@1", 2, ""),
    "quota": (machine(8, quota=4.5), "cores", [0, 0], "0-3@0 4-7@0", 2, ""),
    "unknown": (machine(2, 2), "numa", [UNKNOWN] * 2, "0-3 0-3", 2, "does not say"),
    "unknown and apart": (machine(2, 2), "cores", [UNKNOWN, 0], "2-3@1 0-1@0", 2, "does not say"),
    "unknown of one": (machine(2), "numa", [UNKNOWN], "0-1@0", 2, ""),
    "outside the mask": (machine(0, 2, 2), "numa", [0], "0-1@1", 2, "none of whose CPUs"),
    "no CPUs": (machine(0, 2, has_cpus=False), "numa", [0], "0-1@1", 2, ""),
    "no memory": (machine(2, 2, has_memory=False), "numa", [0, 1], "0-1 2-3@1", 2, ""),
    "overflow": (machine(1, 1, 2), "cores", [0, 0, 1], "0@0 2-3@2 1@1", 1, ""),
    "threads": (machine(2, smt=True), "cores", [0] * 3, "0,100@0 1@0 101@0", 1, "hardware threads"),
    "too many": (machine(2), "cores", [CPU] * 3, "0-1@0 0-1@0 0-1@0", 0, "3 ranks cannot each"),
    "lopsided mask": (machine(1, 7), "numa", [0] * 4, "0@0 0@0 0@0 0@0", 0, "other cores are free"),
}


def shown(made):
    return " ".join(
        describe_cpus(rank.cpus).split()[1] + ("" if rank.memory_node is None else f"@{rank.memory_node}")
        for rank in made.ranks
    )


@pytest.mark.parametrize("name", PLANS)
def test_each_rank_gets_its_place(name):
    topology, mode, near, expected, cpus_each, warning = PLANS[name]
    made = plan.make(topology, mode, near)
    assert (shown(made), made.cpus_each) == (expected, cpus_each)
    assert [warning in text for text in made.warnings] == [True] * bool(warning)


def test_a_number_of_cores_for_each_rank_is_kept_to_where_it_fits():
    assert shown(plan.make(machine(8), "cores", [CPU] * 2, 2)) == "0-1@0 4-5@0"
    assert "some get only 4" in plan.make(machine(8), "cores", [CPU] * 2, 5).warnings[0]


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.booleans(),
    st.sampled_from(["numa", "cores"]),
    st.lists(st.none() | st.integers(-1, 4), min_size=1, max_size=12),
)
def test_any_plan_stays_in_the_mask_and_cores_are_whole_and_not_shared(sizes, smt, mode, near):
    topology = machine(*sizes, smt=smt)
    masks = [set(rank.cpus) for rank in plan.make(topology, mode, near).ranks]
    allowed = {cpu for core in topology.cores for cpu in core}
    assert len(masks) == len(near) and all(mask and mask <= allowed for mask in masks)
    if mode == "cores" and len(near) <= len(allowed):
        assert sum(map(len, masks)) == len(set().union(*masks))
    if len(near) <= len(topology.cores):
        assert all(mask.isdisjoint(core) or mask >= set(core) for mask in masks for core in topology.cores)


def test_the_topology_is_read_from_sysfs(tmp_path):
    siblings = [(cpu, cpu + 4) for cpu in range(4)]
    wrap = sysfs.made_up(tmp_path, [[0, 1, 4, 5], [2, 3, 6, 7], []], siblings, without_memory=[0])
    source = """if True:
        from dlaunch.launcher.binding import topology
        nodes = topology.read({0, 1, 2, 4, 6, 7}).nodes
        print([(node.cores, node.has_cpus) for node in nodes.values()], end=" ")
        print(nodes[0].has_memory, nodes[2].distances)
    """
    text = subprocess.run([*wrap, sys.executable, "-c", source], capture_output=True, text=True).stdout
    nodes = [(((0, 4), (1,)), True), (((2, 6), (7,)), True), ((), False)]
    assert text == f"{nodes} False { ({0: 22, 1: 16, 2: 10}) }\n"


@pytest.mark.parametrize(
    ("masks", "unpinned", "threads", "shared"),
    [
        ("0 0", 0, 1, "0"),
        ("0,100 0,100", 0, 1, "0,100"),  # one core
        ("0-1 0-1", 0, 1, ""),  # a core for each
        ("0-1 0-1", 0, 4, "0-1"),
        ("0 1 2", 0, 4, ""),
        ("0,100 0,100 1-3,101-103 1-3,101-103", 0, 1, ""),  # none is free
        ("0 0", 3, 1, ""),
    ],
)
def test_pinned_ranks_are_named_only_if_they_could_do_better(masks, unpinned, threads, shared):
    pinned = [frozenset(parse_list(mask)) for mask in masks.split()]
    assert crowding.shared_cpus(pinned, unpinned, machine(4, smt=True).cores, threads) == parse_list(shared)


def test_shared_memory_counts_only_the_cores_that_ranks_can_use_at_once():
    cases = [[0b01, 0b10], [0b11, 0b01], [0b11] * 3, [0b0001, 0b0001, 0b1110]]
    assert list(map(running_at_once, cases)) == [2, 2, 2, 2]
