"""Who is blamed for wrong sums, odd versions and slowness."""

import itertools

import pytest

from dlaunch.launcher.health import fault_isolation, peers
from dlaunch.launcher.health.fault_isolation import Trial


def having(checks, status):
    return {check.host for check in checks if check.status == status}


def sums(hosts, spoilers=(), silent=()):
    def run(groups):
        members = [host for group in groups for host in group]
        assert len(members) == len(set(members)), "a host takes part in one all-reduce at a time"
        return {
            host: Trial(
                "error" if {*group} & {*silent} else "wrong" if {*group} & {*spoilers} else "ok", "seen"
            )
            for group in groups
            for host in group
            if host not in silent
        }

    return fault_isolation.check_sums(list(hosts), run)


@pytest.mark.parametrize(("hosts", "count"), [("abc", 1), ("abcd", 1), ("abcde", 2), ("abcdefgh", 3)])
def test_hosts_that_spoil_everyones_sums_are_blamed_alone(hosts, count):
    for spoilers in itertools.combinations(hosts, count):
        checks = sums(hosts, spoilers)
        assert (having(checks, "fail"), having(checks, "ok")) == ({*spoilers}, {*hosts} - {*spoilers})


def test_two_hosts_that_both_saw_wrong_sums_both_fail():
    assert having(sums("ab", spoilers="a"), "fail") == {"a", "b"}


@pytest.mark.parametrize("hosts", ["ab", "abcd"])
def test_a_host_that_falls_silent_gets_no_other_blamed(hosts):
    assert not having(sums(hosts, silent="a"), "fail")


def test_the_host_with_the_most_broken_links_is_left_out_first():
    assert fault_isolation.well_connected("abcd", [("b", "a"), ("c", "a"), ("d", "a")]) == ["b", "c", "d"]


def test_the_minority_has_the_odd_version_and_in_a_tie_all_do():
    versions = {"a": {"numpy": "2"}, "b": {"numpy": "2"}, "c": {}}
    assert having(peers.compare_versions(versions), "warn") == {"c"}
    assert having(peers.compare_versions({"a": {"numpy": "1"}, "b": {"numpy": "2"}}), "warn") == {"a", "b"}


def test_speed_is_judged_against_the_peers_median():
    checks = peers.compare_compute({"a": 100, "b": 60, "c": 20, "d": 1000, "e": 110, "f": None})
    assert (having(checks, "warn"), having(checks, "skip")) == ({"c"}, {"f"})
