"""The supervisor of a job with roles. No I/O and no clock.

    ended, having failed ──► asks the coordinator ──► granted ──► cleared ──► pending

Invariants:
- A rank that waits for other roles' ports starts only once the coordinator says that all of them listen.
- A rank starts again only with the coordinator's grant, once nothing of it is left, and never after a halt.
- The node says that it is done only if its ranks ended by themselves: one that was told to stop may exit
  with status 0 too.
"""

from __future__ import annotations

import dataclasses
import math
import re
import signal
from dataclasses import dataclass
from typing import Literal

from dlaunch.launcher.agent.supervision import supervisor as s
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice, RankRestarted
from dlaunch.launcher.failure import classify, verdict
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rank_names import is_spawned
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE, Halt
from dlaunch.launcher.rendezvous.roles import RoleOrder, RoleStatus
from dlaunch.launcher.rendezvous.state import QUICK_FAILURE, backoff

# A rank that has only lost its peer spends no restart on an attempt that is about to end.
_VICTIM_PAUSE = 1.0
# A service may well end just before the ranks that it served.
_MISSED_AFTER = 5.0
_PORT_TAKEN = re.compile("address (already )?in use", re.IGNORECASE)
_PORT_IS_HELD = "dlaunch holds ROLE_PORT against other jobs, so a program must bind it with SO_REUSEADDR."
_CANNOT_REJOIN = (
    'In spite of restart = "rank" it cannot start again alone: its role has formed a group or made a State.'
)


@dataclass
class _Restart:
    failure: Failure
    due: float  # of its next step
    phase: Literal["pausing", "asking", "granted", "clearing", "cleared"] = "pausing"
    restarts: int = 0  # the job's, with this one


class RoleSupervisor(s.Supervisor):
    def __init__(self, host: str, max_restarts: int) -> None:
        super().__init__(host)
        self._max_restarts = max_restarts
        self._now = 0.0
        self._status, self._order = RoleStatus(), RoleOrder()
        self._told: RoleStatus | None = None
        self._listening: set[int] = set()
        self._bound: set[int] = set()  # ranks that cannot start again alone
        self._restarts: dict[int, _Restart] = {}
        self._started_at: dict[int, float] = {}
        self._quick_failures: dict[int, int] = {}  # in a row
        self._missed_at: dict[int, float] = {}  # services that have exited

    @property
    def living(self) -> list[int]:
        return list(dict.fromkeys([*super().living, *self._restarts]))

    def stop(self, halt: Halt) -> None:
        if halt.after_failure and self._missed_at:  # which may well be the reason
            names = self.names.describe(*self._missed_at)
            self._actions.append(Notice(f"warning: the service {names} had exited with status 0"))
        self._give_up_restarts()
        super().stop(halt)

    def expect_deaths(self) -> None:
        self._give_up_restarts()
        super().expect_deaths()

    def obey(self, order: RoleOrder) -> None:
        granted = self._status.failed[: max(0, order.restarted - self._status.restarted)]
        self._order = dataclasses.replace(order, listening=order.listening or self._order.listening)
        for later, failure in enumerate(reversed(granted)):
            if failure.rank is not None and (restart := self._restarts.get(failure.rank)):
                restart.phase, restart.restarts = "granted", order.restarts - later
                restart.due = self._now + FAILURE_GRACE
                count = f"restart {restart.restarts} of {self._max_restarts}"
                self._actions.append(RankRestarted(verdict.of_restart(failure, count), failure.kind))
        restarted, failed = self._status.restarted + len(granted), self._status.failed[len(granted) :]
        self._status = dataclasses.replace(self._status, restarted=restarted, failed=failed)

    def handle(self, event: messages.SupervisorInput, now: float) -> None:
        self._now = now
        match event:
            case messages.RankListening(number):
                self._listening.add(number)
            case messages.RankBound(number):
                self._bound.add(number)
            case messages.RankCleared(number):
                if restart := self._restarts.get(number):
                    restart.phase, restart.due = "cleared", now + backoff(self._quick_failures[number])
            case _:
                if isinstance(event, messages.RankStarted):
                    self._started_at[event.rank] = now
                super().handle(event, now)

    def step(self, now: float) -> list[messages.SupervisorAction]:
        self._now = now
        for number, restart in list(self._restarts.items()):
            self._advance(self._ranks[number], restart)
        for number in [number for number, due in self._missed_at.items() if due <= now]:
            del self._missed_at[number]
            text = f"the service {self.names.describe(number)} has exited with status 0"
            self._actions.append(Notice(f"warning: {text}; the other roles go on without it"))
        if self._may_start:
            self._report()
        return super().step(now)

    def deadline(self) -> float:
        restarts = (restart.due for restart in self._restarts.values())
        return min([super().deadline(), *restarts, *self._missed_at.values()])

    def _is_held(self, rank: s.RankState) -> bool:
        return rank.group.waits_for_ports and not self._order.listening

    def _signal(self, rank: s.RankState, stop: messages.StopPrepared) -> None:
        if stop.halt.completes and rank.group.needs_no_grace:
            stop = messages.StopPrepared(dataclasses.replace(stop.halt, signal=signal.SIGKILL))
        super()._signal(rank, stop)

    def _report(self) -> None:
        ranks = self._ranks.values()
        listening = all(rank.number in self._listening for rank in ranks if rank.group.is_awaited)
        done = all(
            rank.phase == "ended" and not rank.has_failed for rank in ranks if not rank.group.is_service
        )
        self._status = dataclasses.replace(self._status, listening=listening, done=done)
        if self._status != self._told:
            self._told = self._status
            self._actions.append(self._status)

    def _conclude(self, rank: s.RankState, failure: Failure | None) -> None:
        group, is_running = rank.group, self._may_start and not rank.has_failed
        failure = failure and classify.among_roles(failure)
        if (
            failure
            and not failure.hint
            and _PORT_TAKEN.search(failure.detail)
            and rank.number in group.programs
        ):
            failure = dataclasses.replace(failure, hint=_PORT_IS_HELD)
        if is_running and not failure and rank.phase == "ended":
            if group.is_awaited and rank.number not in self._listening:
                failure = self._never_listened(rank)
            elif group.is_service and not is_spawned(group):
                self._missed_at[rank.number] = self._now + _MISSED_AFTER
        if is_running and failure and failure.retry and group.restarts_alone:
            if rank.number not in self._bound:
                self._begin_restart(rank, failure)
                return
            failure = dataclasses.replace(failure, hint=f"{failure.hint}\n{_CANNOT_REJOIN}".strip())
        super()._conclude(rank, failure)

    def _never_listened(self, rank: s.RankState) -> Failure:
        message = "exited with status 0 before it listened on its ROLE_PORT"
        hint = "The other roles wait for that, since its role has wait_for_port."
        failure = Failure("startup", message, EXIT_LAUNCHER, self._host, rank.number, hint=hint, log=rank.log)
        return dataclasses.replace(failure, role=rank.group.role, offset=rank.group.offset)

    def _begin_restart(self, rank: s.RankState, failure: Failure) -> None:
        number, now = rank.number, self._now
        is_quick = now - self._started_at.get(number, now) < QUICK_FAILURE
        self._quick_failures[number] = self._quick_failures.get(number, 0) + 1 if is_quick else 0
        rank.has_failed = True
        self._restarts[number] = _Restart(failure, now + _VICTIM_PAUSE * (failure.blame != "cause"))

    def _advance(self, rank: s.RankState, restart: _Restart) -> None:
        if restart.phase == "granted" and rank.phase == "ended":
            restart.phase, restart.due = "clearing", math.inf
            self._actions.append(messages.ClearRank(rank.number, restart.restarts))
        elif restart.phase == "granted" and rank.holds_halt:
            restart.due = self._now + FAILURE_GRACE
        elif self._now >= restart.due:
            restart.due = math.inf
            if restart.phase == "pausing":
                restart.phase = "asking"
                self._status = dataclasses.replace(
                    self._status, failed=[*self._status.failed, restart.failure]
                )
            elif restart.phase == "granted":  # it hangs on its way out
                self._actions.append(messages.SignalRank(rank.number, signal.SIGKILL, to_group=True))
            else:
                del self._restarts[rank.number]
                self._ranks[rank.number] = fresh = s.RankState(rank.number, rank.group)
                self._to_start.append(fresh)

    def _give_up_restarts(self) -> None:
        """The coordinator knows the failures that were asked about."""
        self._actions += [each.failure for each in self._restarts.values() if each.phase == "pausing"]
        self._restarts, self._missed_at = {}, {}
