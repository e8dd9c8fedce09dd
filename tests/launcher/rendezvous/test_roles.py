"""What the coordinator and the nodes' supervisors decide about roles, without processes."""

import dataclasses
import signal

from dlaunch.launcher import codec
from dlaunch.launcher.agent.roles.supervisor import RoleSupervisor
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.classify import among_roles, left_early
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.root_cause import FailureLog
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE, Halt, Node, RendezvousConfig, Status
from dlaunch.launcher.rendezvous.phases import Phases
from dlaunch.launcher.rendezvous.roles import RoleOrder, RoleShape, RoleStatus, count_within_names, place
from dlaunch.launcher.rendezvous.state import JobState

ROLES = [RoleShape("trainer", 2, nodes=1), RoleShape("rollout", 1)]
CONFIG = RendezvousConfig(2, 2, max_restarts=1, roles=ROLES)
DEATH = Failure("signal", "was killed", 137, "b", 3, role="rollout", offset=2)


def test_roles_that_want_only_some_nodes_take_them_in_turn():
    roles = [RoleShape("a", 4, nodes=2), RoleShape("b"), RoleShape("c", 2, nodes=2)]
    assert place(roles, 3) == [[4, 4, 0], [1, 1, 1], [2, 0, 2]]
    assert place(roles, 4) == [[4, 4, 0, 0], [1, 1, 1, 1], [0, 0, 2, 2]]


def begun():
    phases = Phases(CONFIG, "a", JobState("run", 1, "a", {}, {}), 0)
    for name in "ab":
        phases.hear(Status(Node(name, name, 3, address=f"10.0.0.{ord(name)}"), ports=list(range(1, 8))), 0)
    phases.advance(0)
    return phases


def tell(phases, name, **roles):
    phases.hear(Status(Node(name, name, 3), "run", 0, True, roles=RoleStatus(**roles)), 1)
    phases.advance(1)
    return phases.take_decision(1, on_trial=False).orders[name]


def test_ranks_are_numbered_role_by_role_and_each_has_a_port():
    phases = begun()
    assert [list(ranks) for _, ranks in phases.state.ranks()] == [[0, 1, 2], [3]]
    assert phases.decision.values["roles/trainer/endpoints"] == b"10.0.0.97:3,10.0.0.97:4"
    assert phases.decision.values["roles/rollout/endpoints"] == b"10.0.0.97:7,10.0.0.98:7"


def test_each_node_learns_its_place_in_each_role():
    trainer, rollout = begun().assignments["b"].roles
    assert (trainer.node_rank, trainer.layout, trainer.master_ports) == (-1, [[1, 2]], [1, 2])
    assert (rollout.node_rank, rollout.first_rank, rollout.offset, rollout.master_ports) == (1, 1, 2, [5, 6])


def test_torchruns_roles_are_counted_in_the_order_of_their_nodes():
    assert count_within_names([("a", 2), ("b", 1), ("a", 3)]) == [(0, 5), (0, 1), (2, 5)]


def test_waiting_roles_start_and_services_end_only_when_every_node_says_so():
    phases = begun()
    assert not tell(phases, "a", listening=True).roles.listening
    assert tell(phases, "b", listening=True, done=True).roles.listening
    assert tell(phases, "a", done=True).halt.completes
    for name in "ab":
        phases.hear(Status(Node(name, name, 3), "run", 0, False, failures=[DEATH]), 2)
    phases.advance(2)
    assert (phases.state.phase, phases.state.outcome.cause) == ("done", None)


def test_a_restart_is_granted_once_also_by_a_successor_and_only_within_the_budget():
    phases = begun()
    assert tell(phases, "b", failed=[DEATH]).roles == RoleOrder(False, 1, 1)
    successor = Phases(CONFIG, "b", codec.loads(JobState, codec.dumps(phases.state)), 1)
    assert tell(successor, "b", failed=[DEATH]).roles == RoleOrder(False, 1, 1)
    assert tell(successor, "b", restarted=1, failed=[DEATH]).halt.after_failure


TRAINER = messages.RankGroup(range(1), role="trainer", waits_for_ports=True)
ROLLOUT = messages.RankGroup(
    range(3, 4), role="rollout", offset=2, is_service=True, is_awaited=True, restarts_alone=True
)


def running():
    ranks = RoleSupervisor("b", 1)
    for group in (TRAINER, ROLLOUT):
        ranks.handle(group, 0)
    ranks.start()
    assert ranks.step(0) == [RoleStatus(), messages.SpawnRank(3)]
    ranks.handle(messages.RankStarted(3), 0)
    ranks.handle(messages.RankListening(3), 0)
    assert ranks.step(0) == [RoleStatus(listening=True)]
    ranks.obey(RoleOrder(listening=True))
    assert ranks.step(0) == [messages.SpawnRank(0)]
    ranks.handle(messages.RankStarted(0), 0)
    return ranks


def test_a_rank_that_hangs_on_its_way_out_is_killed_before_it_starts_again():
    ranks = running()
    ranks.handle(messages.RankReported(3, DEATH), 10)
    assert ranks.step(10) == [RoleStatus(listening=True, failed=[DEATH])]
    ranks.obey(RoleOrder(True, 1, 1))
    assert ranks.step(10)[-1] == RoleStatus(listening=True, restarted=1)
    assert ranks.step(ranks.deadline()) == [messages.SignalRank(3, signal.SIGKILL, True)]
    ranks.handle(messages.RankExited(3, DEATH), now := 10 + FAILURE_GRACE)
    assert ranks.step(now) == [messages.ClearRank(3, 1)] and 3 in ranks.living
    ranks.handle(messages.RankCleared(3), now)
    assert ranks.step(now) == [messages.SpawnRank(3)]


def test_a_victim_spends_no_restart_on_an_attempt_that_is_ending():
    ranks, victim = running(), dataclasses.replace(DEATH, blame="victim")
    ranks.handle(messages.RankExited(3, victim), 10)
    assert ranks.step(10) == []
    ranks.stop(halt := Halt(signal.SIGTERM, 3, after_failure=True))
    assert ranks.step(20) == [victim, messages.PrepareStop(halt)] and ranks.living == [0]


def test_ranks_that_exit_well_after_a_halt_are_not_done():
    ranks = running()
    ranks.stop(Halt(signal.SIGTERM, 3))
    ranks.handle(messages.RankExited(0, None), 1)
    assert not any(isinstance(action, RoleStatus) for action in ranks.step(1))


def test_a_service_that_exits_well_is_not_restarted_but_is_missed():
    ranks = running()
    ranks.handle(messages.RankExited(3, None), 10)
    assert not any(getattr(action, "has_failed", True) for action in ranks.step(10))
    (notice,) = ranks.step(ranks.deadline())
    assert isinstance(notice, Notice) and "the service rollout rank 1 has exited with status 0" in notice.text


def test_a_service_that_has_just_exited_is_named_if_the_attempt_then_fails():
    ranks = running()
    ranks.handle(messages.RankExited(3, None), 10)
    ranks.step(10)
    ranks.stop(Halt(signal.SIGTERM, 3, after_failure=True))
    assert "rollout rank 1 had exited with status 0" in ranks.step(11)[0].text


def test_a_rank_that_loses_a_connection_is_blamed_only_if_nothing_explains_that():
    def trainer(message, rank=0, **more):
        return Failure("exception", message, 1, "a", rank, role="trainer", **more)

    def blamed(*failures):
        log = FailureLog({}, 0)
        for when, failure in enumerate(failures):
            log.add(failure.host, among_roles(failure), when)
        return log.judge(1, 4).cause.rank

    reset, peer = trainer("ConnectionResetError"), trainer("gloo", 1, blame="peer-gone")
    service = dataclasses.replace(DEATH, kind="exception", exit_code=1)
    assert blamed(reset, peer, service) == 3
    assert blamed(peer, reset) == 0
    assert blamed(trainer("JSONDecodeError"), DEATH) == 3
    left = left_early().of_rank(trainer(""))
    assert blamed(dataclasses.replace(service, message="EOFError"), left, peer) == 0
