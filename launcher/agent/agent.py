"""One node's life. It does no I/O of its own, so the simulation runs this same code.

Invariants:
- Every wait for a helper process has a deadline. Past it the helpers are killed, and the node leaves.
- No attempt or preflight begins, and the node does not end, before the last one's processes are swept.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from dlaunch.launcher import formatting
from dlaunch.launcher.agent import interface as io
from dlaunch.launcher.agent.supervision.grace import Grace, RanksExamined
from dlaunch.launcher.agent.supervision.supervisor import Supervisor
from dlaunch.launcher.agent.supervision.supervisor_messages import RankReported, SupervisorInput
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure import classify
from dlaunch.launcher.failure.outcome import Failure, Outcome, stopped_by
from dlaunch.launcher.rendezvous.member import Member
from dlaunch.launcher.rendezvous.member_messages import Finish, MemberInput, RunPreflight, Start
from dlaunch.launcher.rendezvous.messages import Halt, Node, RendezvousConfig
from dlaunch.launcher.rendezvous.roles import RoleOrder, RoleStatus

R = TypeVar("R", bound=io.Reply)

PREPARE_TIMEOUT = 600.0  # the fork server may be importing from a slow file system
HELPER_TIMEOUT = 60.0
SWEEP_TIMEOUT = 10.0  # the guardian gives up on a process after 5 s
_SETTLE_TIMEOUT = 15.0
_WAKE_PERIOD = 0.5
_QUIET_WAIT = 1.0
_LAST_TERM = 1.0


class Agent:
    def __init__(self, config: RendezvousConfig, node: Node, runtime: io.Runtime) -> None:
        self._config, self._node, self._runtime = config, node, runtime
        self.member = Member(config, node, runtime.renew_ports(), runtime.now())
        self._ranks = Supervisor(node.host)
        self._order: Start | RunPreflight | Finish | None = None
        self._replies: dict[type, Any] = {}
        self._needs_sweep = False
        self._grace = Grace()
        self._killing = False
        self._has_finished = False
        self.signals = 0

    async def run(self) -> Outcome:
        while True:
            order = await self._join()
            if isinstance(order, Finish):
                await self._finish(order.outcome)
                return order.outcome
            await self._clear(self._config.failure_grace)  # what ranks left here that ended by themselves
            if isinstance(order, RunPreflight):
                await self._preflight(order)
                continue
            await self._start(order)
            await self._watch()
            if self._ranks.halt:
                await self._stop()
            await self._settle_commits()
            # The coordinator decides once every node has said this. Its decision is the next order.
            self.member.ranks_ended(self._runtime.renew_ports())

    async def _join(self) -> Start | RunPreflight | Finish:
        self._step()
        while self._order is None:
            await self._turn()
        order, self._order = self._order, None
        return order

    async def _preflight(self, order: RunPreflight) -> None:
        """The checks keep their own time limit. A later order ends them."""
        self._replies.clear()
        self._runtime.perform(order)
        while io.PreflightDone not in self._replies and self._order is None:
            await self._turn()
        done = self._replies.get(io.PreflightDone)
        await self._sweep()
        if done:
            self.member.preflight_done(order, done.failure)

    async def _start(self, order: Start) -> None:
        self._needs_sweep = True
        request = io.PrepareAttempt(order.assignment)
        if await self._ask(request, io.AttemptPrepared, PREPARE_TIMEOUT, unless=lambda: self._ranks.halt):
            self._ranks.start()

    async def _watch(self) -> None:
        """Until the ranks have ended by themselves, or are to be stopped."""
        ranks = self._ranks
        self._step()
        while ranks.living and not ranks.halt:
            if not (awaited := ranks.awaited):
                await self._turn()
            elif not await self._within(HELPER_TIMEOUT, lambda: ranks.halt or ranks.awaited != awaited):
                self._give_up_helpers(HELPER_TIMEOUT)

    async def _stop(self) -> None:
        """The ranks' children too: they may be the real workers behind a shell script."""
        self._grace.watch(self._runtime.now())
        ended = await self._within_grace(lambda: not self._ranks.living)
        if ended and self._ranks.halt and self._ranks.halt.completes:
            self._grace.stop_watching()
            return  # what the ranks have left gets its time, as after any success
        ended = ended and await self._end_leftovers()
        self._grace.stop_watching()
        if not (ended or self._killing) and self._ranks.halt:
            self._announce_kill(self._ranks.halt, self._ranks.living)
        self._ranks.expect_deaths()
        await self._sweep()

    def _announce_kill(self, halt: Halt, living: list[int]) -> None:
        describe = self._ranks.names.describe
        for (offset, role), at_work in self._ranks.names.by_world(self._grace.at_work(living)).items():
            self.member.rank_failed(replace(classify.cut_short(at_work), role=role, offset=offset))
        if halt.fenced and living:
            self._say(f"killing {describe(*living)} now, since the job may go on without this node")
        elif halt.after_failure:
            for reason, ranks in self._grace.idle(living).items():
                self._say(f"killing {describe(*ranks)}: {reason}")
        elif living:
            names, grace = describe(*living), formatting.duration(halt.grace)
            self._say(f"killing {names}: still running after --grace {grace}")

    async def _settle_commits(self) -> None:
        """Without the last of them the job resumes from the one before, so this is not worth a long wait."""
        self._replies.clear()
        self._runtime.perform(io.SettleCommits(with_copy=self.member.status.stop is not None))
        await self._within(_SETTLE_TIMEOUT, lambda: io.CommitsSettled in self._replies or self._killing)

    async def _finish(self, outcome: Outcome) -> None:
        if outcome.cause or not self._needs_sweep:
            await self._clear(self._config.failure_grace)
            return
        # A child may still be uploading logs.
        grace = self._config.grace
        self._grace = Grace(self._runtime.now() + grace)
        found = await self._ask(io.SignalLeftovers(0, []), io.Leftovers, SWEEP_TIMEOUT)
        if found and found.commands and not await self._within(min(grace, _QUIET_WAIT), self._is_alone):
            left = formatting.some([command[:60] for command in found.commands], limit=3)
            self._say(
                f"the ranks are done; waiting up to {formatting.duration(grace)} for what they left: {left}"
            )
            await self._within_grace(self._is_alone)
        await self._clear(_LAST_TERM if found and found.commands else 0)

    # Leaving nothing behind

    async def _clear(self, grace: float) -> None:
        if self._needs_sweep:
            self._grace = Grace(self._runtime.now() + grace)
            await self._end_leftovers()
            await self._sweep()

    async def _end_leftovers(self) -> bool:
        """Ask them to go. False if they have not when the grace ends."""
        if self._grace_left() <= 0:
            return False
        self._replies.clear()
        self._runtime.perform(io.SignalLeftovers(signal.SIGTERM, self._ranks.signalled_groups))
        return await self._within_grace(self._is_alone)

    def _is_alone(self) -> bool:
        return io.LeftoversEnded in self._replies

    async def _sweep(self) -> None:
        self._needs_sweep = False
        if (swept := await self._ask(io.Sweep(), io.Swept, SWEEP_TIMEOUT)) and swept.survivors:
            pids = formatting.some([str(pid) for pid in swept.survivors])
            self._say(f"warning: SIGKILL did not end pid {pids}: stuck in a driver, or another user's")

    def _give_up_helpers(self, waited: float) -> None:
        host, status = self._node.host, self.member.status
        message = f"the guardian or fork server on {host} did not answer for {formatting.duration(waited)}"
        hint = "Look there for a hung file system, or for an import or a fork handler that blocks."
        if status.stop or status.leaving:  # the verdict is about something else
            self._say(f"warning: {message}, and was killed")
        self._fail_node(Failure("node-lost", message, EXIT_LAUNCHER, host, hint=hint))
        self._runtime.perform(io.KillHelpers())
        self._step()

    def _fail_node(self, fault: Failure) -> None:
        self._killing = True
        self._ranks.expect_deaths()
        self.member.fail_node(fault)

    # Waiting

    async def _ask(
        self, request: io.Action, reply: type[R], timeout: float, unless: Callable[[], object] = bool
    ) -> R | None:
        """Something that needs the helper processes."""
        self._replies.clear()
        self._runtime.perform(request)
        if not await self._within(timeout, lambda: reply in self._replies or unless()):
            self._give_up_helpers(timeout)
        return self._replies.get(reply)

    async def _within(self, seconds: float, condition: Callable[[], object]) -> bool:
        end = self._runtime.now() + seconds
        return await self._until(condition, lambda: end - self._runtime.now())

    async def _within_grace(self, condition: Callable[[], object]) -> bool:
        return await self._until(condition, self._grace_left)

    def _grace_left(self) -> float:
        """A later halt moves its end, and a second Ctrl-C ends it."""
        if self._killing:
            return 0
        if self._ranks.is_held_by_prompt:
            return math.inf
        return self._grace.left(self._runtime.now(), all_blocked=self.member.all_blocked)

    async def _until(self, condition: Callable[[], object], left: Callable[[], float]) -> bool:
        """False when no time is left. Each such wait depends on the helpers, so they are not left stopped."""
        wake_at = self._runtime.now() + _WAKE_PERIOD
        while not condition():
            if left() <= 0:
                return False
            if (now := self._runtime.now()) >= wake_at:
                wake_at = now + _WAKE_PERIOD
                self._runtime.perform(io.WakeHelpers())
            await self._turn(min(left(), wake_at - now))
        return True

    # One event, and all that follows from it

    async def _turn(self, timeout: float = math.inf) -> None:
        self._step()
        now = self._runtime.now()
        due = min(self.member.deadline(now), self._ranks.deadline(), self._grace.next_examination)
        if event := await self._runtime.receive(max(0, min(timeout, due - now))):
            self._handle(event, self._runtime.now())
        self._step()

    def _handle(self, event: io.Input, now: float) -> None:
        if isinstance(event, MemberInput):
            self.member.handle(event, now)
        elif isinstance(event, SupervisorInput):
            if isinstance(event, RankReported) and event.saving:
                self.member.rank_is_saving()
            self._ranks.handle(event, now)
        elif isinstance(event, RanksExamined):
            self._on_examined(event, now)
        elif isinstance(event, io.Signalled):
            self._on_signal(event)
        elif isinstance(event, io.StopRequested):
            self.member.stop(signal.SIGTERM, event.reason, whole_job=True)
        elif isinstance(event, io.RestartRequested):
            self.member.request_restart()
        elif isinstance(event, io.AttemptFault):
            self.member.rank_failed(event.failure)
        elif isinstance(event, io.NodeFault):
            self._fail_node(event.failure)
        else:
            self._replies[type(event)] = event

    def _on_examined(self, examined: RanksExamined, now: float) -> None:
        if self._grace.is_watching:
            self._grace.hear(examined, now)
            self._ranks.spare_only_the_saving(examined.ranks)
            at_work = self._grace.at_work(self._ranks.living)
            self.member.ranks_blocked(not at_work)
            if at_work and self._grace.extends_now(now):
                names, grace = self._ranks.names.describe(*at_work), formatting.duration(self._config.grace)
                self._say(f"the attempt has failed; waiting up to --grace {grace} for {names}, still at work")

    def _on_signal(self, event: io.Signalled) -> None:
        self.signals += 1
        is_ctrl_c = event.signal == signal.SIGINT
        if is_ctrl_c and self.signals == 1 and self.member.status.attempt >= 0:
            grace = formatting.duration(self._config.grace)
            self._say(f"stopping; the ranks have {grace}. Press Ctrl-C again to kill them.")
        self._killing |= event.signal == signal.SIGQUIT or (is_ctrl_c and self.signals > 1)
        self._killing |= self._has_finished
        self.member.stop(event.signal, stopped_by(event.signal, event.host), whole_job=event.whole_job)

    def _step(self) -> None:
        """The supervisor's failures go to the member, and the member's halts to the supervisor."""
        now = self._runtime.now()
        if self.member.all_blocked:
            self._ranks.spare_none()
        was_held = self.member.status.at_prompt
        self.member.at_prompt(self._ranks.is_held_by_prompt)
        if self._ranks.halt and (was_held or self.member.status.at_prompt):
            self._grace.begin_anew(self._ranks.halt, self._config.grace, now)
        while actions := self._ranks.step(now) or self.member.step(now) or self._grace.step(now):
            for action in actions:
                if isinstance(action, Failure):
                    self.member.rank_failed(action)
                elif isinstance(action, RoleStatus):
                    self.member.roles_changed(action)
                elif isinstance(action, RoleOrder):
                    self._ranks.obey(action)
                elif isinstance(action, Halt):
                    self._grace.halt(action, self._config.grace, now)
                    self._ranks.stop(action)
                elif isinstance(action, Start | RunPreflight | Finish):
                    self._take_order(action)
                else:
                    self._runtime.perform(action)

    def _take_order(self, order: Start | RunPreflight | Finish) -> None:
        self._order, self._has_finished = order, isinstance(order, Finish)
        if isinstance(order, Start):  # now, since a halt may follow before the ranks are started
            self._ranks, self._grace = self._new_supervisor(), Grace()

    def _new_supervisor(self) -> Supervisor:
        if not self._config.roles:
            return Supervisor(self._node.host)
        from dlaunch.launcher.agent.roles.supervisor import RoleSupervisor

        return RoleSupervisor(self._node.host, self._config.max_restarts)

    def _say(self, text: str) -> None:
        self._runtime.perform(Notice(text))
