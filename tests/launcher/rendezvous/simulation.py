"""A job in virtual time: the real agents, supervisors, coordinators and elections, around a store in memory
and processes that are make-believe.

The rules that must hold at every moment are checked as the job goes.
"""

import collections
import dataclasses
import heapq
import itertools
import random
import types

from dlaunch.launcher import events
from dlaunch.launcher.agent import interface as io
from dlaunch.launcher.agent.agent import Agent
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import failures, wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.commit_messages import Commit, CommitOrder, CommitStatus, Holding, Secured
from dlaunch.launcher.rendezvous.coordinator_driver import CoordinatorDriver
from dlaunch.launcher.rendezvous.member_messages import (
    Connected,
    Elect,
    NodeGone,
    Paused,
    Reconnect,
    RunPreflight,
    Send,
    StatusStored,
    StoreReset,
)
from dlaunch.launcher.rendezvous.messages import LeaderRecord, Node, Order
from dlaunch.launcher.rendezvous.roles import MASTER_PORTS
from dlaunch.store import Store
from dlaunch.store.backend import Missing

TICK = 1e-6  # timers fire a little late, as real ones do


class Died(Exception):
    """The agent was killed in the middle of a step."""


class Link:
    """One agent's backend: compare-and-set registers, and mailboxes that delay, repeat and lose."""

    def __init__(self, job, agent):
        self.job, self.agent = job, agent

    def get(self, keys, timeout):
        if keys[0] not in self.job.registers:
            raise Missing([0])
        return [self.job.registers[keys[0]]]

    def set(self, key, value):
        self.job.registers[key] = value

    def compare_set(self, key, expected, value):
        if self.job.registers.get(key) == expected:
            self.job.registers[key] = value
            self.job.bytes += len(value) + len(expected or b"")
            if (
                key == wire.STATE_KEY.encode()
                and self.agent.fatal_commit
                and self.agent.fatal_commit in value
            ):
                raise Died
        return self.job.registers.get(key)

    def keep(self, key, is_prefix):
        pass

    def purge(self, prefix):
        pass

    def post(self, messages):
        job, chance = self.job, self.job.random
        for box, data in messages:
            job.messages, job.bytes = job.messages + 1, job.bytes + len(data)
            # Never two in a row: a link that loses more is a cut link, which is a fault of its own.
            route = (self.agent, box)
            if route not in job.just_lost and chance.random() < job.loss:
                job.just_lost.add(route)
                continue
            job.just_lost.discard(route)
            for _ in range(1 + (chance.random() < job.loss)):
                job.after(chance.uniform(0, job.delay), job.deliver, box.decode(), data)


class Processes:
    """One node's ranks and helpers. All that they report passes through the helpers."""

    def __init__(self, agent):
        self.agent, self.job = agent, agent.job
        self.helpers = "well"  # or "stopped", until they are woken; "stuck"; "killed"
        self.stubborn = False  # the ranks ignore signals
        self.living, self.signalled, self.held = set(), set(), []
        self.attempt = None  # its key prefix

    def through_helpers(self, call, *arguments):
        if self.helpers in ("stopped", "stuck"):
            self.held.append((call, arguments))
        else:
            call(*arguments)

    def perform(self, action):
        match action:
            case io.PrepareAttempt(assignment):
                assert not self.living, "nothing is left of the attempt before"
                self.attempt, self.signalled = assignment.key_prefix, set()
                first, nproc = assignment.first_rank, self.agent.member.status.node.nproc
                self.agent.post(messages.RankGroup(range(first, first + nproc)))
                self.through_helpers(self.agent.post, io.AttemptPrepared())
            case messages.SpawnRank(rank):
                self.through_helpers(self.spawn, rank)
            case messages.SignalRank(rank):
                assert rank not in self.signalled, "no rank is signalled twice"
                self.signalled.add(rank)
                limit = min(self.agent.halts[-1].grace, self.job.exit_time)
                if not self.stubborn:
                    self.job.after(self.job.random.uniform(0, limit), self.exit, self.attempt, rank, 143)
            case io.SignalLeftovers():
                self.through_helpers(self.agent.post, io.Leftovers([]))
                self.through_helpers(self.agent.post, io.LeftoversEnded())
            case io.Sweep():
                self.through_helpers(self.kill_all)
                self.through_helpers(self.agent.post, io.Swept([]))
            case io.WakeHelpers() if self.helpers == "stopped":
                self.release("well")
            case io.KillHelpers():
                self.release("killed")
                self.kill_all()

    def release(self, state):
        self.helpers, held, self.held = state, self.held, []
        for call, arguments in held:
            call(*arguments)

    def spawn(self, rank):
        self.living.add(rank)
        self.agent.post(messages.RankStarted(rank))
        self.job.after(self.job.work, self.exit, self.attempt, rank, 0)

    def exit(self, attempt, rank, code):
        if attempt == self.attempt and rank in self.living:
            self.living.remove(rank)
            if code or rank in self.signalled:
                self.agent.spoilt.add(attempt)
            failure = Failure("signal", "was killed", code, self.agent.node.host, rank) if code else None
            self.through_helpers(self.agent.post, messages.RankExited(rank, failure))
            if self.held:
                self.agent.post(messages.RankVanished(rank))

    def kill_all(self):
        for rank in sorted(self.living):
            self.exit(self.attempt, rank, 137)


class Commits:
    """One node's ranks, committing a step as soon as they may, and what its agent holds of that."""

    def __init__(self, agent):
        self.agent, self.job = agent, agent.job
        self.held = collections.defaultdict(set)  # node ranks, and "shared", by commit
        self.commits, self.status, self.serial, self.step = {}, CommitStatus(), 0, 0

    def perform(self, action):
        place = self.agent.running
        match action:
            case io.PrepareAttempt():
                resumed = place.resume and place.resume.commit
                self.job.check_resume(place, resumed)
                kept = (resumed, place.resume and place.resume.fallback)
                self.held = collections.defaultdict(
                    set, {k: v for k, v in self.held.items() if self.commits[k] in kept}
                )
                self.serial, self.step = place.first_serial, resumed.step if resumed else 0
                self.report(attempt=place.attempt, secured=None)
                self.job.after(self.job.step_time, self.commit, place, 1)
            case CommitOrder(attempt, stable, interval):
                assert not action.refusal, "all ranks hear the same intervals"
                for name in [name for name in self.held if self.commits[name].serial < stable]:
                    del self.held[name]
                if place and attempt == place.attempt and stable >= self.serial:
                    self.job.stable[place.run] = max(self.job.stable[place.run], self.step)
                    self.serial = stable + 1
                    self.job.after(self.job.step_time, self.commit, place, interval)

    def commit(self, place, interval):
        agent, members = self.agent, self.job.attempts[place.run, place.attempt]
        if agent.running is not place or len(agent.processes.living) < agent.node.nproc:
            return
        buddy, _ = members.get((place.node_rank + 1) % place.nnodes, (None, None))
        if not (buddy and buddy.active) or self.job.now < max(agent.reachable_at, buddy.reachable_at):
            self.job.after(self.job.step_time, self.commit, place, interval)
            return
        self.step += interval
        commit = Commit(self.serial, self.step, place.key_prefix.replace("/", "-"), place.layout, interval)
        buddy.commits.add(commit, {place.node_rank})
        self.add(commit, {place.node_rank, "shared"})
        self.report(secured=Secured(commit, self.job.random.randint(1, 3)))

    def add(self, commit, pieces):
        self.commits[commit.name] = commit
        self.held[commit.name] |= pieces
        self.report()

    def report(self, **changes):
        holdings = [
            Holding(self.commits[name], sorted(pieces - {"shared"}), int("shared" in pieces))
            for name, pieces in self.held.items()
        ]
        self.status = dataclasses.replace(self.status, holdings=holdings, **changes)
        self.agent.post(self.status)


class SimulatedNode:
    """The real agent's runtime."""

    def __init__(self, job, node, rules):
        self.job, self.node, self.rules = job, node, rules
        self.link = Link(job, self)
        self.store = Store(self.link)
        self.now = Clock(
            rules.heartbeat_interval, lambda: job.now, lambda pause: self.inbox.append(Paused(pause))
        ).now
        self.instance = None  # of the job's keys, while it is connected
        self.processes, self.commits = Processes(self), Commits(self)
        self.alive, self.disturbed, self.signalled = True, False, False
        self.frozen_until = self.cut_until = 0.0
        self.fatal_commit = b""  # it dies on committing a state that holds these bytes, before any order
        self.running = self.outcome = self.finished_at = self.leadership = None
        self.starts, self.halts, self.waits, self.notes = [], [], [], []
        self.spoilt, self.ended_at = set(), {}
        self.healthy, self.check_time = True, 0.2
        self.checks, self.notices = [], []
        self.examining = self.passed_at = None  # passed_at: when the check began, until a start uses it up
        self.timer = self.led_epoch = 0
        self.inbox = collections.deque()
        agent = Agent(rules, node, self)
        self.member, self.life = agent.member, agent.run()

    @property
    def active(self):
        return self.alive and self.outcome is None

    @property
    def reachable_at(self):
        return max(self.frozen_until, self.cut_until)

    # Faults

    def kill(self):
        self.alive, self.running = False, None

    def kill_and_tell(self, may_return=False):
        """As when its ssh ends."""
        self.kill()
        failure = Failure("node-lost", f"lost {self.node.host}", 125, self.node.host)
        for other in self.job.agents:
            other.post(NodeGone(self.node.id, failure, self.node.serves_store, may_return))

    def freeze(self, seconds):
        self.disturbed, self.frozen_until = True, max(self.frozen_until, self.job.now + seconds)

    def cut(self, seconds):
        self.disturbed, self.cut_until = True, max(self.cut_until, self.job.now + seconds)

    def stop(self, signum):
        self.signalled = True
        self.post(io.Signalled(signum, self.node.host))

    def usurp(self):
        """Take the lead from a leader that lives, as an impatient newcomer may."""
        leader = self.job.leader()
        self.elect(Elect(LeaderRecord(leader.led_epoch, leader.node.id)), self.instance)

    def fail(self, code=7, **details):
        place = self.running
        if place and place.first_rank in self.processes.living and self.job.now >= self.frozen_until:
            failure = Failure("exit", "failed", code, self.node.host, place.first_rank, **details)
            self.spoilt.add(place.key_prefix)
            self.post(messages.RankReported(place.first_rank, failure, script_ended=False))

    def trouble_helpers(self, state):
        if self.processes.helpers == "well":
            self.processes.helpers = state
            self.disturbed |= state == "stuck"

    def ignore_signals(self):
        self.processes.stubborn = True

    # Running the agent

    def post(self, event):
        self.inbox.append(event)
        self.resume()

    def resume(self, timer=None):
        if not self.active or self.life.cr_running or timer not in (None, self.timer):
            return
        if self.job.now < self.frozen_until:
            self.job.after(self.frozen_until - self.job.now, self.resume, timer)
            return
        self.timer += 1
        try:
            self.job.after(self.life.send(None), self.resume, self.timer)
        except StopIteration as end:
            assert not self.running and not self.processes.living, "a node ends only once its ranks are gone"
            self.outcome, self.finished_at = end.value, self.job.now
            if self.leadership and self.job.now >= self.cut_until:
                self.leadership.driver.leave()

    @types.coroutine
    def receive(self, timeout):
        if not self.inbox:
            yield timeout
        return self.inbox.popleft() if self.inbox else None

    def renew_ports(self):
        if self.running:
            assert not self.processes.living, "the end is told only once the ranks are gone"
            self.ended_at[self.running.key_prefix], self.running = self.job.now, None
        return [next(self.job.ports) for _ in range(MASTER_PORTS + self.node.nproc)]

    def perform(self, action):
        job = self.job
        match action:
            case Send(leader, status) if self.instance and job.now >= self.cut_until:
                wire.send_status(self.store, leader, status)
                self.post(StatusStored())
            case Elect() if self.instance:
                job.after(0, self.elect, action, self.instance)
            case Reconnect():
                job.after(0, self.connect)
            case io.PrepareAttempt(place):
                job.check_start(self, place)
                self.running, self.passed_at = place, None
                self.starts.append((job.now, place))
            case messages.PrepareStop(halt):
                assert self.member.status.running, "a halt is for ranks that run"
                self.halts.append(halt)
                self.post(messages.StopPrepared(halt))
            case RunPreflight():
                assert self.rules.preflight
                assert not self.running and not self.processes.living, "no checks beside ranks"
                self.examining, self.passed_at = action, None
                self.checks.append(job.now)
                job.after(self.check_time, self.end_check, action, job.now)
            case io.SettleCommits():
                self.post(io.CommitsSettled())
            case io.Sweep():
                self.examining = None
            case events.Joined(_, notes):
                self.notes = notes
            case events.Notice(text):
                self.notices.append(text)
            case events.Waiting(text):
                self.waits.append(text)
        self.processes.perform(action)
        if job.step_time:
            self.commits.perform(action)

    def end_check(self, request, began):
        if self.examining is request:
            host = self.node.host
            failure = Failure("startup", f"{host} is ill", 125, host, hint="Mend it.", retry=False)
            self.passed_at = began if self.healthy else None
            self.post(io.PreflightDone(None if self.healthy else failure))

    def did_its_work(self, key_prefix):
        return key_prefix in self.ended_at and key_prefix not in self.spoilt

    def connect(self):
        if self.active and self.job.now < self.reachable_at:
            self.job.after(self.reachable_at - self.job.now, self.connect)
        elif self.active:
            self.instance = wire.join_instance(self.store)
            self.post(Connected(self.node))

    def reset(self, failure):
        if self.leadership:
            self.leadership.over = True
        if self.instance:
            self.instance, self.led_epoch = None, 0
            self.post(StoreReset(failure))

    def read_orders(self):
        if not self.instance:
            return
        if self.active and self.job.now < self.reachable_at:
            self.job.after(self.reachable_at - self.job.now, self.read_orders)
            return
        for data in self.job.boxes.pop(wire.orders_box(self.node.id), []):
            self.post(wire.decode(Order, data))

    def elect(self, request, instance):
        if not self.active or not instance or instance != self.instance:
            return
        if self.job.now < self.reachable_at:
            self.job.after(self.reachable_at - self.job.now, self.elect, request, instance)
            return
        if not (leader := wire.elect_in(self.store, instance, self.node.id, request.silent)):
            self.reset(failures.store_emptied(self.node))
            return
        if leader.leader == self.node.id and leader.epoch != self.led_epoch:
            self.led_epoch, self.leadership = leader.epoch, Leader(self, leader, request)
        self.post(leader)


class Leader:
    def __init__(self, agent, leader, election):
        self.agent, self.job, self.box = agent, agent.job, wire.statuses_box(leader)
        clock = Clock(agent.rules.heartbeat_interval, lambda: self.job.now)
        self.driver = CoordinatorDriver(agent.store, agent.rules, agent.node, leader, election, clock)
        self.coordinator, self.over, self.timer = None, False, 0
        self.job.readers[self.box] = self.turn
        self.job.after(self.job.random.uniform(0, self.job.delay), self.turn)

    def turn(self, timer=None):
        agent, job = self.agent, self.job
        if self.over or not agent.alive or timer not in (None, self.timer):
            return
        self.timer += 1
        if job.now < agent.reachable_at:
            self.over = not agent.active
            job.after(agent.reachable_at - job.now, self.turn, self.timer)
            return
        try:
            self.coordinator = self.coordinator or self.driver.take_over()
            patience = self.coordinator and self.driver.turn(self.coordinator, job.boxes.pop(self.box, []))
        except Died:
            agent.kill()
            return
        self.over = patience is None
        if not self.over:
            job.check_state(self.coordinator.state)
            job.after(patience, self.turn, self.timer)


class Job:
    def __init__(self, rules, seed=0, work=10.0, delay=0.001, loss=0.0, exit_time=0.1, step_time=0):
        self.rules, self.random = rules, random.Random(seed)
        self.work, self.delay, self.loss, self.exit_time = work, delay, loss, exit_time
        self.now, self.events, self.numbers = 0.0, [], itertools.count()
        self.registers, self.boxes, self.readers = {}, collections.defaultdict(list), {}
        self.store_back_at = 0.0
        self.just_lost, self.ports = set(), itertools.count(10000)
        self.messages = self.bytes = 0
        self.agents = []
        self.step_time = step_time  # 0: the ranks have no State
        self.stable = collections.Counter()  # the last step that a node has heard to be, by run
        self.attempts = {}  # (run, attempt) -> {node rank: (agent, assignment)}

    def join(self, host=None, nproc=2, rank=None, rules=None, **details):
        number = len(self.agents)
        node = Node(f"id{number:04}", host or f"n{number}", nproc, rank, address="127.0.0.1", **details)
        agent = SimulatedNode(self, node, rules or self.rules)
        self.agents.append(agent)
        self.readers[wire.orders_box(node.id)] = agent.read_orders
        agent.cut_until = self.store_back_at
        agent.connect()
        return agent

    # Faults of the store

    def empty_store(self, snapshot=()):
        """As Redis does on FLUSHALL, or when it restarts: nobody is told."""
        self.registers = dict(snapshot)
        self.boxes.clear()

    def restart_store(self, seconds):
        """As a TCP store does: its clients notice."""
        self.empty_store()
        self.store_back_at = self.now + seconds
        for agent in self.agents:
            agent.cut_until = max(agent.cut_until, self.store_back_at)
            agent.reset(failures.store_stopped(agent.node))

    def freeze_store(self, seconds):
        """With the node that serves it."""
        self.store_back_at = self.now + seconds
        for agent in self.agents:
            (agent.freeze if agent.node.serves_store else agent.cut)(seconds)

    def after(self, seconds, call, *arguments):
        heapq.heappush(self.events, (self.now + seconds + TICK, next(self.numbers), call, arguments))

    def deliver(self, box, data):
        self.boxes[box].append(data)
        if box in self.readers:
            self.readers[box]()

    def run(self, seconds):
        end = self.now + seconds
        while self.events and self.events[0][0] <= end:
            self.now, _, call, arguments = heapq.heappop(self.events)
            call(*arguments)
        self.now = end

    def finish(self, seconds=600):
        self.run(seconds)
        assert not [agent.node.id for agent in self.agents if agent.active], "these nodes hang"
        self.check_endings()

    def leader(self):
        return max(self.agents, key=lambda agent: agent.led_epoch)

    # The rules

    def check_state(self, state):
        assert state.restarts <= self.rules.max_restarts
        for agent in self.agents if state.lost else ():
            healthy = agent.active and not agent.disturbed and not agent.member.status.leaving
            assert not (healthy and agent.node.id in state.lost), "a healthy node is never given up"

    def check_start(self, agent, place):
        assert not agent.running, "one attempt at a time on a node"
        assert place.restarts <= self.rules.max_restarts
        assert self.rules.min_nodes <= place.nnodes <= self.rules.max_nodes
        if self.rules.preflight:
            assert agent.passed_at is not None, "each start needs a pass of its own"
            for other, theirs in self.attempts.get((place.run, place.attempt - 1), {}).values():
                ended = other.ended_at.get(theirs.key_prefix, 0)
                assert other.disturbed or ended <= agent.passed_at, "from after the attempt before"
        claim = agent.node.claimed_rank
        assert claim is None or claim >= place.nnodes or claim == place.node_rank, "claims are honoured"
        # With one layout for all and no node rank taken twice, this makes the ranks cover 0..n-1.
        sizes = [nproc for nodes, nproc in place.layout for _ in range(nodes)]
        assert (sizes[place.node_rank], sum(sizes[: place.node_rank])) == (agent.node.nproc, place.first_rank)
        members = self.attempts.setdefault((place.run, place.attempt), {})
        assert place.node_rank not in members, "an attempt has one membership"
        for other, theirs in itertools.islice(members.values(), 1):
            assert other is not agent
            for name in ("key_prefix", "layout", "restarts", "master_address", "master_ports", "resume"):
                assert getattr(theirs, name) == getattr(place, name), "members agree"
        members[place.node_rank] = (agent, place)
        for other in self.agents:
            if other.running and other.running.run == place.run and not other.disturbed:
                assert other.running.attempt >= place.attempt, "the attempt before has ended"

    def check_resume(self, place, commit):
        assert (commit.step if commit else 0) >= self.stable[place.run], "no stable commit is lost in silence"

    def check_endings(self):
        for run in {run for run, _ in self.attempts}:
            last = self.attempts[max(key for key in self.attempts if key[0] == run)].values()
            # A node that was told to stop may be let go alone, with a status of its own.
            steady = [a for a, _ in last if a.alive and not a.disturbed and not a.signalled]
            assert len({agent.outcome.exit_code for agent in steady}) <= 1, "one exit status"
            if any(agent.outcome and agent.outcome.cause is None for agent, _ in last):
                for agent, place in last:
                    assert len(last) == place.nnodes
                    assert agent.did_its_work(place.key_prefix), "success means that every rank did its work"
