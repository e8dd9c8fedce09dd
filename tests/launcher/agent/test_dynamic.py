"""Spawning, without processes: the requests, where their processes go, and whose leaving is a departure."""

import os
import signal
from dataclasses import replace

import pytest

from dlaunch.collectives.pmi.dynamic import SpawnCommand, SpawnReader, read_name_request
from dlaunch.collectives.pmi.protocol import segment_prefixes
from dlaunch.launcher import rank_names
from dlaunch.launcher.agent.dynamic import placement
from dlaunch.launcher.agent.dynamic.departures import POOL_WORKER, of_role, to_judge
from dlaunch.launcher.agent.monitors.departures import DepartureJudge
from dlaunch.launcher.agent.supervision import supervisor as s
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.agent.supervision.grace import Activity
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView, Wait
from dlaunch.launcher.rendezvous.messages import Halt
from dlaunch.launcher.rendezvous.state import NodeSlot

NODES = [NodeSlot("", "a.site", 2, "10.0.0.1"), NodeSlot("", "b", 1, "10.0.0.2"), NodeSlot("", "c", 1, "")]
OFFSET, ROLE = rank_names.spawned_world(1, "")


def block(number, total, arguments, rest="info_num=0"):
    lines = ["mcmd=spawn", "nprocs=2", "execname=a b", f"totspawns={total}", f"spawnssofar={number}"]
    lines += [f"argcnt={len(arguments)}", *(f"arg{at}={each}" for at, each in enumerate(arguments, 1))]
    return os.fsencode("\n".join([*lines, rest, "endcmd"])).split(b"\n")


def test_a_spawn_of_several_commands_is_one_request_with_its_arguments_as_they_were():
    arguments = ("", " a=b ", "x\\y", "if 1:\n\nendcmd\ncmd=init\nnprocs=3", "\udcff")
    rest = "preput_num=1\npreput_key_0=PORT\npreput_val_0=p\ninfo_num=1\ninfo_key_0=wdir\ninfo_val_0=/a b"
    *earlier, request = map(SpawnReader().feed, block(1, 2, arguments, rest) + block(2, 2, ()))
    assert not any(earlier) and request.values == {"PORT": "p"}
    assert request.commands == (
        SpawnCommand(("a b", *arguments), 2, {"wdir": "/a b"}),
        SpawnCommand(("a b",), 2),
    )


def test_a_request_that_cannot_be_used_still_ends():
    *_, large = map(SpawnReader().feed, block(1, 1, ["x" * 60_000] * 20))
    *_, broken = map(SpawnReader().feed, block(1, 1, (), "info_num=1"))
    assert "1 MiB" in large.problem and "form" in broken.problem


def test_names_and_ports_may_hold_spaces():
    request = read_name_request(b"cmd=publish_name service=my pool port=a b")
    assert (request.action, request.service, request.port) == ("publish", "my pool", "a b")
    assert (
        read_name_request(b"cmd=lookup_name service=x").reply("a b") == b"cmd=lookup_result rc=0 port=a\\ b\n"
    )


def test_shared_memory_is_known_by_the_names_of_mpich_5_0_and_of_later_releases():
    assert set(segment_prefixes("a")) > set(segment_prefixes("a-1")[:2])
    assert "mpich_shm_e40c292c_" in segment_prefixes("a")  # FNV-1a's published test vector


def test_processes_fill_the_nodes_from_the_callers_on():
    assert placement.spread(1, NODES, own=1) == [(1, 1)]
    assert placement.spread(7, NODES, own=1) == [(1, 2), (2, 2), (0, 3)]


def test_each_command_goes_to_the_hosts_that_it_names():
    def place(*hosts):
        commands = [SpawnCommand(("x",), 3, {"host": host} if host else {}) for host in hosts]
        return placement.on_named_hosts(commands, NODES, ["", "", "login"], own=1, folder="")

    assert place("A:2,10.0.0.2", "", "login") == [(0, 2), (1, 4), (2, 3)]
    with pytest.raises(RequestError, match="consecutive"):
        place("a", "b", "a")


def departure(*ranks):
    judge = DepartureJudge()
    return judge.observe(to_judge(ranks), 0) or judge.observe(to_judge(ranks), 10)


def view(number, wait=None, *, has_left=False):
    world = {"role": ROLE, "offset": OFFSET} if number >= OFFSET else {}
    return RankView(
        number, "h", 1, "exited" if has_left else "running", wait=wait, has_left=has_left, **world
    )


def test_a_spawned_process_that_has_left_is_missed_only_by_a_call_that_reaches_it():
    gone, barrier = view(OFFSET, has_left=True), Wait("Barrier", 9, 9, needs_all=True)
    assert not departure(view(0, Wait("init_process_group", 9, 9)), gone)
    assert not departure(view(0, barrier), view(1), gone, view(OFFSET + 1))
    assert departure(view(0, Wait("recv", 9, 9, is_remote=True)), gone).rank == OFFSET
    assert departure(view(0), gone, view(OFFSET + 1, barrier)).rank == OFFSET


def test_a_rank_that_waits_for_its_workers_does_not_miss_a_rank_that_has_left():
    assert not departure(view(0, Wait("recv", 9, 9, is_remote=True)), view(1, has_left=True), view(OFFSET))


def test_a_pools_workers_miss_their_parents_once_all_of_those_have_left():
    gone, worker = view(0, has_left=True), replace(view(OFFSET), program=POOL_WORKER)
    assert departure(gone, worker).waits == {OFFSET: "MPIPoolExecutor"}
    assert not departure(gone, view(1), worker)
    assert not departure(gone, replace(worker, state="finishing"))


def test_a_rank_that_waits_for_another_role_does_not_miss_one_of_its_own_that_has_left():
    own = [view(0, Wait("recv", 9, 9, is_remote=True)), view(1, has_left=True)]
    own = [replace(rank, role="trainer") for rank in own]
    for has_left in (False, True):
        other = replace(view(2, has_left=has_left), role="rollout", offset=2)
        assert bool(departure(*of_role([*own, other], "trainer"))) == has_left


def test_a_failed_rank_has_a_moment_in_which_to_end_what_it_has_spawned():
    ranks = s.Supervisor("h")
    ranks.handle(messages.RankGroup(range(1)), 0)
    ranks.handle(messages.RankGroup(range(OFFSET, OFFSET + 1), role=ROLE, offset=OFFSET), 0)
    ranks.start()
    for action in ranks.step(0):
        ranks.handle(messages.RankStarted(action.rank), 0)
    ranks.handle(messages.RankReported(0, failure := Failure("exception", "bad", 1)), 1)
    ranks.handle(messages.StopPrepared(Halt(signal.SIGTERM, 3, after_failure=True)), 1)
    assert ranks.step(1) == [failure]
    ranks.spare_only_the_saving([Activity(OFFSET, "")])
    assert ranks.step(1 + s.OWN_EXIT) == [messages.SignalRank(OFFSET, signal.SIGTERM, False)]
