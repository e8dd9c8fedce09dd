"""A job in virtual time: real members, coordinators and elections, around a store in memory.

The rules that must hold at every moment are checked as the job goes.
"""

import collections
import heapq
import itertools
import random

from dlaunch.launcher.failure.outcome import Failure, stopped_by
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.clock import Clock
from dlaunch.launcher.rendezvous.leading import Leadership
from dlaunch.launcher.rendezvous.member import Elect, Examine, Finish, Member, Notice, Send, Start, Waiting
from dlaunch.launcher.rendezvous.messages import Halt, LeaderRecord, Node, Order
from dlaunch.launcher.rendezvous.state import MASTER_PORTS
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


class Agent:
    def __init__(self, job, node, rules):
        self.job, self.node, self.rules = job, node, rules
        self.link = Link(job, self)
        self.keys = Store(self.link)
        self.clock = Clock(rules.heartbeat_interval, lambda: job.now)
        self.member = Member(rules, node, self.new_ports(), self.clock.now())
        self.alive, self.disturbed, self.signalled = True, False, False
        self.frozen_until = self.cut_until = 0.0
        self.fatal_commit = b""  # it dies on committing a plan that holds these bytes, before any order
        self.running = self.outcome = self.finished_at = self.leadership = None
        self.starts, self.halts, self.waits, self.notes = [], [], [], []
        self.completed, self.ended_at = set(), {}
        self.healthy, self.check_time = True, 0.2
        self.checks, self.notices = [], []
        self.examining = self.passed_at = None  # passed_at: when the check began, until a start uses it up
        self.timer = self.led_epoch = 0

    def new_ports(self):
        return [next(self.job.ports) for _ in range(MASTER_PORTS + self.node.nproc)]

    @property
    def active(self):
        return self.alive and self.outcome is None

    @property
    def reachable_at(self):
        return max(self.frozen_until, self.cut_until)

    # Faults

    def kill(self):
        self.alive, self.running = False, None

    def freeze(self, seconds):
        self.disturbed, self.frozen_until = True, max(self.frozen_until, self.job.now + seconds)

    def cut(self, seconds):
        self.disturbed, self.cut_until = True, max(self.cut_until, self.job.now + seconds)

    def stop(self, signum):
        self.signalled = True
        self.tell(lambda now: self.member.stop(signum, stopped_by(signum, self.node.host)))

    def usurp(self):
        """Take the lead from a leader that lives, as an impatient newcomer may."""
        leader = self.job.leader()
        self.elect(Elect(LeaderRecord(leader.led_epoch, leader.node.id)))

    def fail(self, code=7, **details):
        if (place := self.running) and self.job.now >= self.frozen_until:
            failure = Failure("exit", "failed", code, self.node.host, place.first_rank, **details)
            self.completed.add((place.keys, "not"))
            self.tell(lambda now: self.member.rank_failed(failure))

    # The member's driver

    def tell(self, event):
        if not self.active:
            return
        if self.job.now < self.frozen_until:
            self.job.after(self.frozen_until - self.job.now, self.tell, event)
            return
        now = self.clock.now()
        event(now)
        actions = self.member.step(now)
        self.timer += 1
        self.job.after(self.member.deadline(now) - now, self.wake, self.timer)
        for action in actions:
            self.act(action)

    def wake(self, timer):
        if timer == self.timer:
            self.tell(lambda now: None)

    def act(self, action):
        job = self.job
        match action:
            case Send(lead, status) if job.now >= self.cut_until:
                self.link.post([(wire.statuses_box(lead).encode(), wire.encode(self.node, status))])
                self.member.stored(self.clock.now())
            case Elect():
                job.after(0, self.elect, action)
            case Start(place, notes):
                job.check_start(self, place)
                self.running, self.notes, self.passed_at = place, notes, None
                self.starts.append((job.now, place))
                job.after(job.work, self.end_ranks, place)
            case Halt():
                assert self.running, "a halt is for ranks that run"
                self.halts.append(action)
                self.completed.add((self.running.keys, "not"))
                job.after(
                    job.random.uniform(0, min(action.grace, job.exit_time)), self.end_ranks, self.running
                )
            case Examine():
                assert self.rules.preflight
                assert not self.running, "no checks beside ranks"
                self.examining, self.passed_at = action, None
                self.checks.append(job.now)
                job.after(self.check_time, self.end_check, action, job.now)
            case Notice(notes):
                self.notices += notes
            case Waiting(text):
                self.waits.append(text)
            case Finish(outcome):
                assert not self.running, "a node finishes only once its ranks are gone"
                self.outcome, self.finished_at = outcome, job.now
                if self.leadership and job.now >= self.cut_until:
                    self.leadership.driver.leave()

    def end_ranks(self, place):
        def ended(now):
            if self.running is place:
                self.running, self.ended_at[place.keys] = None, self.job.now
                self.completed.add(place.keys)
                self.member.ranks_ended(self.new_ports())

        self.tell(ended)

    def end_check(self, request, began):
        def ended(now):
            if self.examining is request:
                host = self.node.host
                unfit = Failure("startup", f"{host} is ill", 125, host, hint="Mend it.", retry=False)
                self.examining, self.passed_at = None, began if self.healthy else None
                self.member.examined(request, None if self.healthy else unfit)

        self.tell(ended)

    def did_its_work(self, keys):
        return keys in self.completed and (keys, "not") not in self.completed

    def read_orders(self):
        if self.active and self.job.now < self.reachable_at:
            self.job.after(self.reachable_at - self.job.now, self.read_orders)
            return
        for data in self.job.boxes.pop(wire.orders_box(self.node.id), []):
            self.tell(lambda now, data=data: self.member.receive(wire.decode(Order, data), now))

    def elect(self, request):
        if not self.active:
            return
        if self.job.now < self.reachable_at:
            self.job.after(self.reachable_at - self.job.now, self.elect, request)
            return
        lead = wire.elect(self.keys, self.node.id, request.silent)
        if lead.leader == self.node.id and lead.epoch != self.led_epoch:
            self.led_epoch, self.leadership = lead.epoch, Leader(self, lead, request.lost_leader(lead))
        self.tell(lambda now: self.member.elected(lead, now))


class Leader:
    def __init__(self, agent, lead, lost):
        self.agent, self.job, self.box = agent, agent.job, wire.statuses_box(lead)
        clock = Clock(agent.rules.heartbeat_interval, lambda: self.job.now)
        self.driver = Leadership(agent.keys, agent.rules, agent.node, lead, lost, clock)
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
            job.check_plan(self.coordinator.plan)
            job.after(patience, self.turn, self.timer)


class Job:
    def __init__(self, rules, seed=0, work=10.0, delay=0.001, loss=0.0, exit_time=0.1):
        self.rules, self.random = rules, random.Random(seed)
        self.work, self.delay, self.loss, self.exit_time = work, delay, loss, exit_time
        self.now, self.events, self.numbers = 0.0, [], itertools.count()
        self.registers, self.boxes, self.readers = {}, collections.defaultdict(list), {}
        self.just_lost, self.ports = set(), itertools.count(10000)
        self.messages = self.bytes = 0
        self.agents = []
        self.attempts = {}  # (run, attempt) -> {node rank: (agent, assignment)}

    def join(self, host=None, nproc=2, rank=None, rules=None, **details):
        number = len(self.agents)
        node = Node(f"id{number:04}", host or f"n{number}", nproc, rank, address="127.0.0.1", **details)
        agent = Agent(self, node, rules or self.rules)
        self.agents.append(agent)
        self.readers[wire.orders_box(node.id)] = agent.read_orders
        agent.tell(lambda now: agent.member.connected(node))
        return agent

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

    def check_plan(self, plan):
        assert plan.restarts <= self.rules.max_restarts
        for agent in self.agents if plan.lost else ():
            healthy = agent.active and not agent.disturbed and not agent.member.status.leaving
            assert not (healthy and agent.node.id in plan.lost), "a healthy node is never given up"

    def check_start(self, agent, place):
        assert not agent.running, "one attempt at a time on a node"
        assert place.restarts <= self.rules.max_restarts
        assert self.rules.min_nodes <= place.nnodes <= self.rules.max_nodes
        if self.rules.preflight:
            assert agent.passed_at is not None, "each start needs a pass of its own"
            for other, theirs in self.attempts.get((place.run, place.attempt - 1), {}).values():
                ended = other.ended_at.get(theirs.keys, 0)
                assert other.disturbed or ended <= agent.passed_at, "from after the attempt before"
        claim = agent.node.claimed_rank
        assert claim is None or claim >= place.nnodes or claim == place.node_rank, "claims are honoured"
        # With one layout for all and no seat taken twice, this makes the ranks cover 0..n-1.
        sizes = [nproc for nodes, nproc in place.layout for _ in range(nodes)]
        assert (sizes[place.node_rank], sum(sizes[: place.node_rank])) == (agent.node.nproc, place.first_rank)
        members = self.attempts.setdefault((place.run, place.attempt), {})
        assert place.node_rank not in members, "an attempt has one membership"
        for other, theirs in itertools.islice(members.values(), 1):
            assert other is not agent
            for name in ("keys", "layout", "restarts", "master_address", "master_ports"):
                assert getattr(theirs, name) == getattr(place, name), "members agree"
        members[place.node_rank] = (agent, place)
        for other in self.agents:
            if other.running and other.running.run == place.run and not other.disturbed:
                assert other.running.attempt >= place.attempt, "the attempt before has ended"

    def check_endings(self):
        for run in {run for run, _ in self.attempts}:
            last = self.attempts[max(key for key in self.attempts if key[0] == run)].values()
            # A node that was told to stop may be let go alone, with a status of its own.
            steady = [a for a, _ in last if a.alive and not a.disturbed and not a.signalled]
            assert len({agent.outcome.exit_code for agent in steady}) <= 1, "one exit status"
            if any(agent.outcome and agent.outcome.cause is None for agent, _ in last):
                for agent, place in last:
                    assert len(last) == place.nnodes
                    assert agent.did_its_work(place.keys), "success means that every rank did its work"
