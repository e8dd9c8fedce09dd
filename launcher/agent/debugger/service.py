"""This node's prompts in the life of the job: who hears of one, what waits for it, and when it ends.

Invariants:
- A halt for a failure, or at the job's end, waits for a post-mortem prompt and for one that a user is at. Any
  other halt ends them all.
- A prompt that is ended by a halt lets its rank go on only after the rank has been signalled.
- No prompt waits longer than --debug-timeout while nobody is attached to any of the job's.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
from dataclasses import replace

from dlaunch.launcher import formatting
from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.debugger import post_mortem
from dlaunch.launcher.agent.debugger.session import Session, User
from dlaunch.launcher.agent.debugger.users import Users
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.prompt_count import PromptCount
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.events import Notice
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.launcher.tasks import Tasks, in_thread
from dlaunch.launcher.terminal.messages import PromptNews, PromptOrder
from dlaunch.launcher.terminal.store_link import StoreLink
from dlaunch.store import StoreError

_LONGEST_PERIOD = 2.0
_TOGETHER = 0.2  # ranks that stop within this time are announced in one line


class Debuggers:
    def __init__(self, services: AgentServices, tasks: Tasks) -> None:
        self._services, self._config, self._tasks = services, services.config, tasks
        self._loop = asyncio.get_running_loop()
        self._users = Users(services.console, services.terminals.link)
        self._numbers = itertools.count(1)
        self._sessions: dict[Session, Attempt] = {}
        self._admitted: dict[Session, bool] = {}  # those of --post-mortem, once asked about
        self._announced: dict[Session, bool] = {}  # False while that is due
        self._watched: Attempt | None = None
        if terminal := self._users.terminal:
            services.terminals.on_prompt = lambda order: self._obey(terminal, order)

    def connect(self, attempt: Attempt, number: int, pid: int, sock: socket.socket) -> None:
        if not (rank := attempt.ranks.get(number)):
            sock.close()
            return
        for earlier in [each for each in self._sessions if each.pid == pid]:
            earlier.drain()  # it may have continued since
        session = next((each for each in self._sessions if each.pid == pid), None)
        session = session or Session(next(self._numbers), rank, pid, self._review, self._services.publish)
        self._sessions[session] = attempt
        session.connect(sock)
        if self._watched is not attempt:
            self._watched = attempt
            self._tasks.start(self._watch(attempt))

    def open_link(self) -> str:
        """For a `dlaunch debug`. Returns its id, which we choose so that no old message fits it."""
        link_id, store, key = (
            os.urandom(12).hex(),
            self._services.store.job_store,
            self._config.store.prompt_key,
        )
        link = StoreLink(store, link_id, key, PromptOrder, is_agent=True)

        async def serve() -> None:
            await link.run(lambda order: self._obey(link, order))
            self._users.remove(link)
            self.review()

        self._tasks.start(serve())
        return link_id

    def review(self) -> None:
        """After a halt or a signal too."""
        for session in list(self._sessions):
            self._review(session)

    def close(self) -> None:
        for session in list(self._sessions):
            session.end()

    def _obey(self, user: User, order: PromptOrder) -> None:
        self._users.obey(user, order)
        if order.kind in ("attach", "detach"):
            self.review()

    def _review(self, session: Session) -> None:
        if not (attempt := self._sessions.get(session)):
            return
        attempt.held_up = self._loop.time()
        if session.has_ended:
            del self._sessions[session]
            self._admitted.pop(session, None)
            self._announced.pop(session, None)
            self._users.withdraw(session)
        elif not session.is_known:
            return
        elif attempt.halt and not self._holds_halt(session, attempt):
            self._users.withdraw(session)
            if session.is_post_mortem or session.rank.was_signalled:
                session.end()
        elif session.is_unasked and session not in self._admitted:
            self._admitted[session] = False
            self._tasks.start(self._admit(session, attempt))
        elif self._admitted.get(session, True):
            self._offer(session, attempt)
        self._note_rank(session, attempt)

    def _holds_halt(self, session: Session, attempt: Attempt) -> bool:
        return not attempt.ends_prompts and bool(session.is_post_mortem or session.user)

    def _note_rank(self, session: Session, attempt: Attempt) -> None:
        rank = session.rank
        own = [each for each in self._sessions if each.rank is rank]
        rank.is_at_prompt = bool(own)
        rank.hold_halt(any(self._holds_halt(each, attempt) for each in own))

    async def _admit(self, session: Session, attempt: Attempt) -> None:
        if await post_mortem.is_due(self._services, attempt, session.rank) and not session.has_ended:
            self._admitted[session] = True
            self._review(session)
        else:
            session.end()

    def _offer(self, session: Session, attempt: Attempt) -> None:
        text = f"{session.name} on {attempt.host} is at {_place([session])}"
        self._users.offer(
            session, PromptNews("waiting", session.number, text, self._advice([session], attempt))
        )
        if attempt.halt and not session.is_post_mortem:
            how = "has failed" if attempt.halt.after_failure else "is complete"
            self._services.publish(Notice(f"the attempt {how}, and ends when {session.name} continues"))
        if session not in self._announced and (session.is_piped or not self._users.terminal):
            if all(self._announced.values()):
                self._loop.call_later(_TOGETHER, self._announce, attempt)
            self._announced[session] = False

    def _announce(self, attempt: Attempt) -> None:
        due = [session for session, is_done in self._announced.items() if not is_done]
        self._announced.update(dict.fromkeys(due, True))
        if waiting := [session for session in due if not session.user]:
            text = self._advice(waiting, attempt)
            self._services.publish(Notice(text))
            # Whoever started the nodes one by one watches the first. Slurm puts all their output together.
            if attempt.assignment.node_rank and not self._config.signals_reach_ranks:
                self._tasks.start(self._tell_first_node(text))

    async def _tell_first_node(self, text: str) -> None:
        store = self._services.store.job_store
        with contextlib.suppress(StoreError):  # the rendezvous judges the store
            if state := await in_thread(lambda: wire.read_state(store)):
                await in_thread(lambda: queries.tell(store, [state.slots[0].id], Query("notice", text)))

    def _advice(self, sessions: list[Session], attempt: Attempt) -> str:
        config, numbers = self._config, {session.rank.number for session in sessions}
        command = f"dlaunch debug {config.job_id}" + f" --rank {sessions[0].label}" * (len(numbers) == 1)
        where = "" if config.store.url and not config.store.debug_key else f" on {attempt.host}"
        who, verb = attempt.names.describe(*numbers), "waits" if len(numbers) == 1 else "wait"
        return (
            f"{who} on {attempt.host} {verb} "
            f"at {_place(sessions)}. Within --debug-timeout {formatting.duration(config.debug_timeout)}, "
            f"attach from a shell{where}:\n  {command}"
        )

    async def _watch(self, attempt: Attempt) -> None:
        """Runs while the attempt has prompts here."""
        timeout, count = self._config.debug_timeout, PromptCount(self._services.store.job_store, attempt)
        attended = self._loop.time()
        await count.add_node()
        while sessions := [session for session, own in self._sessions.items() if own is attempt]:
            attempt.held_up = now = self._loop.time()
            if await count.is_attended(here=any(session.user for session in sessions)):
                attended = now
            for session in sessions:
                if not (session.user or session.has_ended) and (
                    now - max(attended, session.unattended_since) >= timeout
                ):
                    self._give_up(session, attempt)
            await asyncio.sleep(min(timeout / 4, _LONGEST_PERIOD))
        self._watched = None if self._watched is attempt else self._watched
        await count.remove_node()

    def _give_up(self, session: Session, attempt: Attempt) -> None:
        rank, waited = session.rank, formatting.duration(self._config.debug_timeout)
        message = (
            f"{session.name} on {attempt.host} waited {waited} at {_place([session])}, and nobody attached"
        )
        if session.is_post_mortem:
            self._services.publish(Notice(message))
            session.end()
        elif not attempt.halt:
            hint = "Remove it, or pass it with PYTHONBREAKPOINT=0. A longer --debug-timeout gives more time."
            failure = Failure(
                "stall", message, EXIT_TIMEOUT, attempt.host, rank.number, hint=hint, retry=False
            )
            failure = replace(failure, log=rank.log, role=rank.world.role, offset=rank.world.offset)
            self._services.post(AttemptFault(failure))


def _place(sessions: list[Session]) -> str:
    places = sorted({session.place for session in sessions if not session.is_post_mortem})
    return f"a breakpoint ({formatting.some(places, limit=3)})" if places else "a post-mortem prompt"
