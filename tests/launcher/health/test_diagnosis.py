"""The schedule and the diagnosis together, on simulated networks with planted faults."""

import itertools
import random

import pytest

from dlaunch.launcher.health.findings import Link
from dlaunch.launcher.health.links.diagnosis import diagnose
from dlaunch.launcher.health.links.schedule import LinkSchedule

SIZES = [3, 4, 5, 6, 7, 8, 12, 17, 32, 33, 34, 63, 200]


def names(size):
    return [f"node{number}" for number in range(size)]


def examine(size, broken=(), slow=(), far=(), clocks=None, seed=0, hiccups=0.0):
    """Bandwidth varies threefold. A hiccup spoils a probe outright, but never the same direction twice."""
    chance, spoilt, clocks = random.Random(seed), set(), clocks or {}

    def measure(ends, bandwidth):
        rate = chance.uniform(1e9, 3e9) / (100 if ends in slow else 1)
        latency = chance.uniform(3e-5, 1e-3) + (0.05 if ends in far else 0)
        if ends in broken:
            return Link(*ends, "broken", detail="no answer", fault="silent")
        if ends not in spoilt and chance.random() < hiccups:
            spoilt.add(ends)
            if chance.random() < 0.3:
                return Link(*ends, "broken", detail="no answer", fault="silent")
            rate, latency = rate / 50, latency + 0.1
        offset = clocks.get(ends[1], 0) - clocks.get(ends[0], 0) + chance.uniform(-0.5, 0.5) * latency
        rate = rate if bandwidth else None
        return Link(*ends, "ok", latency, rate, clock_offset=offset, clock_error=latency / 2)

    schedule = LinkSchedule(names(size))
    for round_ in schedule:
        schedule.record(measure(ends, round_.bandwidth) for ends in round_.probes)
    findings = diagnose(schedule.hosts, schedule.links)
    assert all(check.fix for check in findings.checks if check.status in ("warn", "fail"))
    return findings


def blamed(findings):
    kinds = ("bad_nodes", "bad_links", "slow_nodes", "slow_links")
    return {kind: getattr(findings, kind) for kind in kinds if getattr(findings, kind)}


def around(host, size, way="both"):
    inward = {(peer, host) for peer in names(size) if peer != host}
    outward = {(host, peer) for peer, _ in inward}
    return {"in": inward, "out": outward, "both": inward | outward}[way]


def both_ways(one, other):
    return {(one, other), (other, one)}


def sampled_pairs(size):
    hosts = names(size)
    return [
        list(ends)
        for ends in next(iter(LinkSchedule(hosts))).probes
        if hosts.index(ends[0]) < hosts.index(ends[1])
    ]


def problems(findings, name):
    return [check for check in findings.checks if check.name == name and check.status != "ok"]


@pytest.mark.parametrize("size", [2, *SIZES])
def test_noise_raises_no_alarm(size):
    for seed in range(20 if size < 10 else 1):
        findings = examine(size, seed=seed, hiccups=0.15)
        assert (findings.status, blamed(findings)) == ("ok", {}), seed


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("fault", "kind"), [("broken", "bad"), ("slow", "slow")])
def test_one_fault_is_blamed_on_its_node_or_link(size, fault, kind):
    chance = random.Random(size)
    for way in ("in", "out", "both"):
        host = chance.choice(names(size))
        findings = examine(size, seed=size, **{fault: around(host, size, way)})
        assert blamed(findings) == {f"{kind}_nodes": [host]}
        assert [check.host for check in problems(findings, "links")] == [host]
    pair = chance.choice(sampled_pairs(size))
    for directions in (both_ways(*pair), {tuple(pair)}, {tuple(pair[::-1])}):
        findings = examine(size, seed=size, **{fault: directions})
        assert blamed(findings) == {f"{kind}_links": [pair]}
        assert findings.status == ("fail" if kind == "bad" else "warn")


@pytest.mark.parametrize("seed", range(12))
def test_many_faults_at_once_are_found_exactly(seed):
    chance = random.Random(seed)
    size = chance.choice([chance.randint(8, 32), chance.randint(33, 200)])
    odd = chance.sample(names(size), 2 * max(1, size // 16))
    bad, slow = (sorted(half, key=names(size).index) for half in (odd[::2], odd[1::2]))
    cut, thin = chance.sample([pair for pair in sampled_pairs(size) if set(pair).isdisjoint(odd)], 2)

    def planted(hosts, pair):
        return both_ways(*pair).union(*(around(h, size, chance.choice(["in", "out", "both"])) for h in hosts))

    findings = examine(size, planted(bad, cut), planted(slow, thin), seed=seed)
    assert blamed(findings) == {
        "bad_nodes": bad,
        "bad_links": [cut],
        "slow_nodes": slow,
        "slow_links": [thin],
    }


@pytest.mark.parametrize("way", ["in", "out"])
def test_the_last_healthy_host_is_not_blamed_for_its_peers(way):
    findings = examine(3, around("node0", 3, way) | around("node2", 3, way))
    assert blamed(findings) == {"bad_nodes": ["node0", "node2"]}


def test_bad_nodes_do_not_turn_a_bad_link_into_more_bad_nodes():
    findings = examine(5, around("node0", 5) | around("node1", 5) | both_ways("node2", "node3"))
    assert blamed(findings) == {"bad_nodes": ["node0", "node1"], "bad_links": [["node2", "node3"]]}


def test_a_split_network_is_blamed_on_the_links_across_it():
    across = [[one, other] for one in names(6)[:3] for other in names(6)[3:]]
    assert blamed(examine(6, set().union(*(both_ways(*pair) for pair in across)))) == {"bad_links": across}


def test_a_host_whose_whole_sample_is_bad_is_cleared_by_new_peers():
    peers = {host for pair in sampled_pairs(100) if "node50" in pair for host in pair} - {"node50"}
    findings = examine(100, set().union(*(around(peer, 100) for peer in peers)))
    assert blamed(findings) == {"bad_nodes": sorted(peers, key=names(100).index)}


def test_a_firewall_on_every_host_blames_them_all():
    findings = examine(4, set(itertools.permutations(names(4), 2)))
    assert blamed(findings) == {"bad_nodes": names(4)}
    assert {check.status for check in findings.checks if check.name == "clock"} == {"skip"}


def test_two_hosts_cannot_tell_a_node_from_a_link_and_say_so():
    for fault, kind in (("broken", "bad_links"), ("slow", "slow_links")):
        findings = examine(2, **{fault: around("node1", 2, "in")})
        assert blamed(findings) == {kind: [["node0", "node1"]]}
        assert "only two hosts" in problems(findings, "links")[0].detail


def test_a_long_round_trip_is_slow_too():
    findings = examine(4, far=both_ways("node1", "node3"))
    assert blamed(findings) == {"slow_links": [["node1", "node3"]]}
    assert "round trip" in problems(findings, "links")[0].detail


@pytest.mark.parametrize("size", [3, 4, 9, 200])
@pytest.mark.parametrize(("skew", "words"), [(30, "30s ahead of"), (-7200.5, "2.0h behind")])
def test_skew_is_blamed_on_the_odd_host(size, skew, words):
    for host in ("node0", names(size)[-1]):
        (check,) = problems(examine(size, clocks={host: skew}), "clock")
        assert (check.host, check.status) == (host, "warn")
        assert words in check.detail


@pytest.mark.parametrize("size", [2, 4])
def test_clocks_without_a_majority_name_every_host(size):
    findings = examine(size, clocks=dict.fromkeys(names(size)[: size // 2], 9))
    assert [check.host for check in problems(findings, "clock")] == names(size)


def test_an_offset_within_its_uncertainty_is_no_skew():
    assert diagnose(["a", "b"], [Link("a", "b", "ok", 3.0, clock_offset=1.4, clock_error=1.5)]).status == "ok"


def test_a_host_that_was_not_measured_is_skipped():
    findings = diagnose(["a", "b", "c"], [Link("a", "b", "ok", 1e-4), Link("b", "a", "ok", 1e-4)])
    assert [check.status for check in findings.checks if check.host == "c"] == ["skip", "skip"]
