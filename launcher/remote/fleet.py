"""The first launcher of a job on listed hosts. The rendezvous runs the job; this starts the nodes,
speaks for them with one voice, and ends what it knows can no longer succeed.

    log in everywhere ──► every node has checked the job ──► they join ──► the spares join
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import resource
import signal
from typing import Any

from dlaunch.launcher import cgroups, formatting
from dlaunch.launcher.agent.terminal import TerminalRelay, open_stdin
from dlaunch.launcher.agent.waits import in_thread, unless_set
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import EXIT_TIMEOUT
from dlaunch.launcher.failure import verdict
from dlaunch.launcher.failure.outcome import Failure, Outcome, stopped_by
from dlaunch.launcher.output.console import Console
from dlaunch.launcher.remote import login
from dlaunch.launcher.remote.connection import Link
from dlaunch.launcher.remote.hostfile import Host
from dlaunch.launcher.remote.protocol import VERSION, Command, Event, Go, Request
from dlaunch.launcher.rendezvous.failures import OUTLIVING_STORE
from dlaunch.launcher.rendezvous.messages import FAILURE_GRACE, RendezvousConfig

_SLOW_LOGIN = 3.0
# A wait that goes on is mentioned again after this long, whichever node reports it.
_REMINDER = 25.0
_FLUSH_PATIENCE = 2.0
_FDS_PER_HOST = 8


class Fleet:
    def __init__(
        self, hosts: list[Host], launch: LaunchRequest, rules: RendezvousConfig, ssh: list[str]
    ) -> None:
        self._launch, self._rules, self._ssh = launch, rules, ssh
        self._loop = asyncio.get_running_loop()
        self._console = Console()
        self._mark = f"dlaunch-{os.urandom(12).hex()}"
        self._living = [Link(host, self._mark, self._console, self._on_event) for host in hosts]
        self._seated: list[Link] = []  # empty until the nodes are told to join
        self._outcomes: list[Outcome] = []
        self._cause: Failure | None = None  # known here, and not to the rendezvous
        self._casualties: list[Failure] = []  # hosts that a tolerant job never had
        self._stop: Failure | None = None
        self._interrupted = asyncio.Event()
        self._relay: TerminalRelay | None = None
        self._said: dict[str, float] = {}
        self._starts: set[str] = set()
        self._running = False

    async def run(self) -> Outcome:
        for signum in (*JOB_SIGNALS, signal.SIGTSTP):
            if signal.getsignal(signum) != signal.SIG_IGN:
                self._loop.add_signal_handler(signum, self._on_signal, signum)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        _make_room_for(len(self._living))
        self._beat()
        self._loop.call_later(_SLOW_LOGIN, self._call_the_roll)
        self._loop.call_later(self._rules.join_timeout, self._give_up_logins)
        places = asyncio.gather(*map(self._locate, self._living))
        if await unless_set(self._interrupted, _finished(places)):
            await asyncio.gather(*[self._see_through(link, self._request(link)) for link in self._living])
        if self._relay:
            self._relay.close()
        outcome = self._conclude()
        outcome = dataclasses.replace(outcome, casualties=[*outcome.casualties, *self._casualties])
        if cause := outcome.cause:
            opening = f"job {self._launch.job_id}"
            self._console.say(verdict.describe(outcome, cause, opening), alarm=cause.kind != "stopped")
        else:
            await unless_set(self._interrupted, self._console.flush(None))
        await self._console.flush(_FLUSH_PATIENCE)
        return outcome

    # Starting

    async def _locate(self, link: Link) -> None:
        link.is_local = await in_thread(lambda: login.is_this_machine(link.host))

    def _request(self, link: Link) -> Request:
        stdin = -1
        if link.is_local and link is self._living[0]:
            stdin, self._relay = open_stdin(lambda: self._on_typed(link))
        return Request(
            version=VERSION,
            mark=self._mark,
            launch=dataclasses.replace(self._launch, nproc=link.host.slots or self._launch.nproc),
            folder=login.working_folder(),
            env=self._share_of_cores() if link.is_local else login.travelling(os.environ),
            over_ssh=not link.is_local,
            loopback_only=link.is_local and all(other.is_local for other in self._living),
            stdin=stdin,
        )

    def _share_of_cores(self) -> dict[str, str]:
        """Each node of a rehearsal would take the whole machine for its own."""
        here = [link.host.slots or self._launch.nproc or 1 for link in self._living if link.is_local]
        if len(here) == 1 or os.environ.get("OMP_NUM_THREADS"):
            return {}
        return {"OMP_NUM_THREADS": str(max(1, cgroups.usable_cpus() // sum(here)))}

    def _beat(self) -> None:
        for link in self._living:
            link.send(None)
        self._loop.call_later(self._rules.heartbeat_interval, self._beat)

    def _late(self) -> list[Link]:
        return [link for link in self._living if not link.ready and not link.dismissed]

    def _call_the_roll(self) -> None:
        if late := self._late():
            self._console.say(
                f"waiting for the login to {formatting.some([link.host.login for link in late])}"
            )
            self._loop.call_later(_REMINDER, self._call_the_roll)

    def _give_up_logins(self) -> None:
        why = f"no answer within --join-timeout {formatting.duration(self._rules.join_timeout)}"
        for link in self._late():
            hint = f"Check that `ssh {link.host.login} true` ends by itself."
            link.hang_up()
            self._do_without(link, link.failure(why, hint=hint, code=EXIT_TIMEOUT))

    def _join_when_ready(self) -> None:
        if not (self._seated or self._late() or self._cause or self._stop):
            self._seated = self._usable()[: self._rules.max_nodes]
            for node_rank, link in enumerate(self._seated):
                self._join(link, node_rank)

    def _join_spares(self) -> None:
        """Only once the others have their seats, which a quick spare would take."""
        for link in self._usable() if self._seated and not self._stop else ():
            if not link.joined:
                self._join(link, None)

    def _join(self, link: Link, node_rank: int | None) -> None:
        first = self._seated[0]
        assert first.ready and link.ready
        name = first.host.name
        if first.is_local and link.is_local:
            name, addresses = "", ["127.0.0.1"]
        else:  # an end of an ssh connection is an address that is known to work
            addresses = link.ready.ssh_addresses[:1] if first.is_local else first.ready.ssh_addresses[1:]
        fallback = os.uname().nodename if first.is_local else name
        hosts = [seated.host.name for seated in self._seated]
        address = next(iter(addresses), fallback)
        go = Go(node_rank, hosts, link is first, name, address, first.ready.port, len(self._usable()))
        link.joined = True
        link.send(Command(go))

    # While it runs

    def _on_event(self, link: Link, event: Event) -> None:
        if event.topic == "ready":
            self._join_when_ready()
        elif event.topic == "check":  # the others are there, and one may need replacing
            self._join_spares()
        if not event.text or self._cause or (event.topic == "wait" and self._running and not link.has_run):
            return
        key, now = f"{event.topic} {event.key}", self._loop.time()
        if key in self._said and (event.topic != "wait" or now < self._said[key] + _REMINDER):
            return
        self._said[key] = now
        self._console.say(event.text, alarm=event.topic == "restart")
        if event.topic == "restart":
            self._running = False
        elif event.topic == "start":
            self._running = True
            self._starts.add(event.key)
            self._join_spares()

    def _on_typed(self, link: Link) -> None:
        for stream in link.streams.values():
            stream.prompt_was_answered()
        self._console.user_ended_line()

    def _on_signal(self, signum: int) -> None:
        if signum == signal.SIGTSTP:
            self._console.say("a job on listed hosts cannot be suspended; Ctrl-C stops it")
            return
        stopping = signum not in (signal.SIGUSR1, signal.SIGUSR2)
        if stopping:
            self._stop = self._stop or stopped_by(signum, os.uname().nodename)
            self._interrupted.set()
        patience = self._rules.grace + FAILURE_GRACE + _FLUSH_PATIENCE
        for link in self._living:
            if link.joined:
                link.send(Command(signal=signum))
            if stopping:  # an ssh whose output nobody reads would never end
                self._loop.call_later(patience if link.joined else 0, link.hang_up)

    # Ending

    def _usable(self) -> list[Link]:
        return [link for link in self._living if not link.dismissed]

    async def _see_through(self, link: Link, request: Request) -> None:
        failure = await link.run(self._ssh, request)
        self._living.remove(link)
        if link.outcome and link.outcome.cause and not link.ready:
            refusal = link.outcome.cause
            failure = link.failure(refusal.message, code=refusal.exit_code)
        if self._rules.tolerant and link.dismissed and not link.outcome and self._serves_store(link):
            message = "it served the store, and fell silent"  # so the rendezvous cannot tell of it
            self._casualties.append(Failure("node-lost", message, EXIT_TIMEOUT, link.host.name))
        if failure:
            self._do_without(link, failure)
        elif link.outcome:
            self._outcomes.append(link.outcome)
            self._after_leaving(link, link.outcome)

    def _serves_store(self, link: Link) -> bool:
        return not self._launch.store and self._seated[:1] == [link]

    def _can_spare(self, link: Link) -> bool:
        needed = 1 if self._rules.tolerant else self._rules.min_nodes
        return not self._serves_store(link) and len(self._usable()) >= needed

    def _do_without(self, link: Link, failure: Failure) -> None:
        if self._cause or self._stop or any(outcome.cause is None for outcome in self._outcomes):
            return
        if self._can_spare(link) and (self._rules.max_restarts or self._rules.tolerant or not link.has_run):
            if self._rules.tolerant and not link.joined:  # of the others the rendezvous will tell
                self._casualties.append(failure)
            lines = [f"warning: {failure.message}; going on without it", *failure.detail.splitlines()]
            self._console.say("\n  ".join(filter(None, [*lines, failure.hint])))
            self._join_spares()
            self._join_when_ready()
            return
        if self._serves_store(link) and link.has_run:
            hint = f"{failure.hint} It served the store. {OUTLIVING_STORE}"
            failure = dataclasses.replace(failure, hint=hint.strip())
        self._cause = failure
        for other in self._living:
            if other.has_run:
                other.send(Command(signal=signal.SIGTERM))
            self._loop.call_later(self._rules.failure_grace if other.has_run else 0, other.hang_up)

    def _after_leaving(self, link: Link, outcome: Outcome) -> None:
        """The rendezvous would wait for a replacement, but nobody is going to start one."""
        over = link.has_run and not any(other.has_run for other in self._living)
        if outcome.cause and not over and self._can_spare(link):
            self._join_spares()
            return
        for other in self._living:
            if not other.joined:
                other.hang_up()
            elif (outcome.cause or outcome.casualties) and not self._stop:
                # It has most likely heard the same, and is leaving.
                self._loop.call_later(FAILURE_GRACE + _FLUSH_PATIENCE, other.hang_up)
            else:  # word of its start may still be on the way
                self._loop.call_later(_FLUSH_PATIENCE, other.hang_up_if_idle)

    def _conclude(self) -> Outcome:
        if self._cause or not self._outcomes:
            return Outcome(self._cause or self._stop, attempts=len(self._starts))
        outcome = max(self._outcomes, key=_authority)
        if self._stop and outcome.cause and outcome.cause.kind in ("stopped", "store-lost"):
            return dataclasses.replace(outcome, cause=self._stop)
        return outcome


def _authority(outcome: Outcome) -> tuple[bool, int, bool]:
    """A node that left early, or was cut off, does not know how the job ended."""
    cause = outcome.cause
    return cause is None, outcome.attempts, cause is not None and cause.kind != "store-lost"


async def _finished(future: asyncio.Future[Any]) -> bool:
    await future
    return True


def _make_room_for(hosts: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FDS_PER_HOST * hosts:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
