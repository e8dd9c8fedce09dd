import itertools
from collections import Counter

import pytest

from dlaunch.launcher.health.findings import Link
from dlaunch.launcher.health.links.schedule import LinkSchedule


def healthy(ends, bandwidth):
    return Link(*ends, "ok", 1e-4, 1e9 if bandwidth else None)


def run(size, measure=healthy, **options):
    schedule, rounds = LinkSchedule([f"n{number}" for number in range(size)], **options), []
    for round_ in schedule:
        assert schedule.rounds_done == len(rounds) < schedule.rounds_expected
        if round_.bandwidth:
            busy = [host for ends in round_.probes for host in ends]
            assert len(busy) == len(set(busy))
        rounds.append(round_)
        schedule.record(measure(ends, round_.bandwidth) for ends in round_.probes)
    return schedule, rounds


@pytest.mark.parametrize("size", range(2, 33))
def test_up_to_32_hosts_every_direction_is_measured_once_in_the_fewest_rounds(size):
    schedule, rounds = run(size)
    measured = [ends for round_ in rounds if round_.bandwidth for ends in round_.probes]
    assert sorted(measured) == sorted(itertools.permutations(schedule.hosts, 2))
    assert len(rounds) == 1 + 2 * (size - 1 + size % 2)


@pytest.mark.parametrize("size", [33, 34, 46, 99, 200])
def test_a_sample_has_few_rounds_and_joins_all_hosts(size):
    schedule, rounds = run(size)
    assert len(rounds) == 13
    assert min(Counter(link.target for link in schedule.links).values()) >= 5
    reached = {"n0"}
    while more := {link.target for link in schedule.links if link.source in reached} - reached:
        reached |= more
    assert len(reached) == size


def test_one_host_has_no_rounds():
    assert run(1)[1] == []


def test_a_dead_host_costs_two_rounds_of_waiting():
    _, rounds = run(16, lambda ends, speed: Link(*ends, "broken") if "n3" in ends else healthy(ends, speed))
    assert sum(any("n3" in ends for ends in round_.probes) for round_ in rounds) == 2


def test_a_suspect_is_measured_again_alone_and_its_best_is_kept():
    rates = iter([2e6, 3e6, 1e6, 1e6])

    def measure(ends, bandwidth):
        return (
            Link(*ends, "ok", 1e-4, next(rates))
            if bandwidth and ends == ("n0", "n1")
            else healthy(ends, bandwidth)
        )

    schedule, rounds = run(4, measure)
    assert [round_.probes for round_ in rounds[7:]] == [[("n0", "n1")]] * 3
    assert schedule.links[0].bandwidth == 3e6


def test_a_link_that_breaks_only_under_load_stays_broken():
    def measure(ends, bandwidth):
        return Link(*ends, "broken") if bandwidth and ends == ("n0", "n1") else healthy(ends, bandwidth)

    assert run(4, measure)[0].links[0].state == "broken"


def test_a_dropped_host_is_probed_no_more_and_leaves_no_links():
    schedule = LinkSchedule(["a", "b", "c", "d"])
    for number, round_ in enumerate(schedule):
        assert number == 0 or not any("c" in ends for ends in round_.probes)
        schedule.drop("c")
        schedule.record(healthy(ends, round_.bandwidth) for ends in round_.probes)
    assert [(link.source, link.target) for link in schedule.links] == list(itertools.permutations("abd", 2))


def test_without_bandwidth_one_round_is_enough():
    assert [round_.bandwidth for round_ in run(8, bandwidth=False)[1]] == [False]
