"""One rank's process: its output, its signals, and its symptoms, which go to the supervisor as events."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dlaunch.launcher.agent.ranks.rank_monitor import RankMonitor
from dlaunch.launcher.agent.supervision import supervisor_messages as messages
from dlaunch.launcher.agent.world import World
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.child_channel import ChildMessage
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure import classify, memory, peer_errors
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.failure.views import RankView
from dlaunch.launcher.output import repeats
from dlaunch.launcher.output.console import STDERR
from dlaunch.launcher.output.routing import Route
from dlaunch.launcher.output.stream import RankStream
from dlaunch.launcher.sampling.offers import Offers
from dlaunch.launcher.terminal.node import RankTerminals

if TYPE_CHECKING:
    from dlaunch.launcher.binding.plan import RankBinding

_TIME_TO_PROMPT = 10.0  # with --post-mortem


class Rank:
    def __init__(
        self,
        number: int,
        world: World,
        host: str,
        oom: memory.OomWatch,
        post: Callable[[messages.SupervisorInput], None],
        node_ranks: Mapping[int, Rank],
    ) -> None:
        self.number, self.world, self.log = number, world, world.log_path(number)
        self._host, self._oom, self._post, self._node_ranks = host, oom, post, node_ranks
        self.streams: list[RankStream] = []  # stdout, stderr
        self.monitor: RankMonitor | None = None  # of a Python rank
        self.offers = Offers()
        self.failure: Failure | None = None  # its first
        self.failed_at = 0.0
        self.is_at_prompt = self._holds_halt = self.was_signalled = False  # see debugger/service.py
        self.pid = 0
        self.binding: RankBinding | None = world.bindings.get(number)
        self.last_cpus: list[int] = []  # of a Python rank, as its script ended
        self.status: int | None = None  # an exit code, or minus a signal's number
        self.shown_frames: tuple[str, ...] = ()  # of the traceback that it has put on the console
        self._is_on_console = self._prints_traceback = self._has_succeeded = False

    @property
    def is_running(self) -> bool:
        return self.pid != 0 and self.status is None

    def open_stream(self, terminals: RankTerminals, stream: int, route: Route, *, has_stdin: bool) -> int:
        """Returns the rank's end."""
        ours, theirs = terminals.open_stream(stream, route, has_stdin=has_stdin)
        self._is_on_console |= stream == STDERR and route.shown
        self.streams.append(ours)
        return theirs

    def open_monitor(self, on_import: Callable[[ChildMessage], None]) -> dict[int, int]:
        """Returns the rank's ends, by the numbers that it is to know them by."""
        control, their_control = socket.socketpair()
        dumps, their_dumps = os.pipe()
        self.monitor = RankMonitor(control, dumps, self._reported, on_import)
        return {
            channel.CONTROL_FD: their_control.detach(),
            channel.STACK_FD: their_dumps,
            channel.MEMORY_FD: self.offers.listen(),
        }

    def close(self) -> None:
        self._post = lambda _: None  # its number may belong to a rank of the next attempt
        for stream in self.streams:
            stream.close()
        if self.monitor:
            self.monitor.close()
        self.offers.close()

    # What becomes of it

    def started(self, pid: int) -> None:
        self.pid = pid
        if self.monitor:
            self.monitor.pid = pid
        self._post(messages.RankStarted(self.number, self.log))

    def not_started(self, reason: str) -> None:
        failure = Failure("startup", f"could not be started: {reason}", EXIT_LAUNCHER)
        self._post(messages.RankExited(self.number, self._explain(failure)))

    def exited(self, status: int) -> None:
        if self.monitor:
            self.monitor.drain()
        if status > 0 and self._has_only_failed_to_finalize():
            status = 0
        self.status, failure = status, None
        if status:
            stack = self.monitor.crash_stack() if self.monitor else []
            failure = self._explain(classify.from_status(status, self._last_lines(), stack))
        elif fault := self.world.fault_in_leaving(self.number, script_ended=self._has_succeeded):
            failure = self._as_own(fault)
        self._post(messages.RankExited(self.number, failure))

    def aborted(self, code: int, last_words: Sequence[str] = ()) -> None:
        if self._has_only_failed_to_finalize():
            return
        failure = self._explain(classify.from_abort(code, last_words or self._last_lines()))
        self._post(messages.RankReported(self.number, failure, script_ended=False))

    def refused(self, what: str, hint: str) -> None:
        """It has asked for what it cannot have. The error that it gets may be lost in a thread."""
        failure = self._as_own(Failure("startup", what, 1, hint=hint, retry=False))
        self._post(messages.RankReported(self.number, failure, script_ended=False))

    def cannot_go_on(self, message: str) -> None:
        failure = self._as_own(Failure("startup", message, EXIT_LAUNCHER))
        self._post(messages.RankReported(self.number, failure, script_ended=False))

    def _has_only_failed_to_finalize(self) -> bool:
        """After the script has succeeded. Across hosts MPICH aborts there if a peer took `os._exit(0)`."""
        if not self.monitor:
            return False
        self.monitor.drain()
        is_done = self._has_succeeded and self.monitor.has_retired
        return is_done and any("MPI_Finalize failed" in line for line in self._last_lines())

    def _reported(self, report: ChildMessage) -> None:
        if report["event"] == "exit-handlers-ran":
            self.last_cpus = report["cpus"]
            self._post(messages.ExitHandlersRan(self.number))
            return
        if report.get("prints") and self._is_on_console:
            self._expect_traceback(report["traceback"])
        failure, self._has_succeeded = None, report["event"] == "finished"
        if not self._has_succeeded:
            failure = self._explain(classify.from_report(report, self._last_lines()))
        if failure and failure.blame == "cause" and self.world.config.post_mortem:
            self.hold_halt(True)  # however short the grace
            asyncio.get_running_loop().call_later(_TIME_TO_PROMPT, self._give_up_prompt)
        self._post(messages.RankReported(self.number, failure, saving=report.get("saving", False)))

    def hold_halt(self, holds: bool) -> None:
        """For a debugger's prompt."""
        if holds != self._holds_halt:
            self._holds_halt = holds
            self._post(messages.RankPrompted(self.number, holds))

    def _give_up_prompt(self) -> None:
        if not self.is_at_prompt:
            self.hold_halt(False)

    def check_presence(self) -> None:
        if self.is_running and system.has_ended(self.pid):
            self._post(messages.RankVanished(self.number))

    def found_at(self, view: RankView) -> None:
        """Where it is, or the exception that it is in the middle of, may explain why its peers fail."""
        if self.status != 0 and (ending := classify.giving_up(view, self._last_lines())):
            self._post(messages.RankSuspected(self.number, self._as_own(ending)))
        elif self.is_running and view.state != "finishing":
            for record in classify.observed(view, self.monitor.handling if self.monitor else None):
                self._post(messages.RankSuspected(self.number, self._as_own(record)))

    def _explain(self, failure: Failure) -> Failure:
        full = (self.monitor and self.monitor.full_shared_memory) or memory.full_shared_memory()
        small = memory.too_small_for_mpi(len(self._node_ranks)) if self.world.uses_mpi() else ""
        failure = self._as_own(classify.with_evidence(failure, self._oom.evidence(), full, small))
        if self.failure is None:
            self.failure, self.failed_at = failure, time.monotonic()
        return failure

    def _as_own(self, failure: Failure) -> Failure:
        place: dict[str, Any] = {"host": self._host, "rank": self.number}
        place |= {"role": self.world.role, "offset": self.world.offset}
        place["program"] = self.world.account(self.number)
        view = failure.view and dataclasses.replace(failure.view, **place)
        printed = failure.kind == "exit" and bool(peer_errors.printed_stack(self.streams[1].tail()))
        shown = self._is_on_console and (self._prints_traceback or printed)
        peers = tuple(self.world.offset + peer for peer in failure.ranks)
        return dataclasses.replace(failure, log=self.log, view=view, shown=shown, ranks=peers, **place)

    # Signals

    def send(self, signum: int, *, to_group: bool) -> None:
        if self.is_running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                try:
                    os.kill(-self.pid if to_group else self.pid, signum)
                except ProcessLookupError:  # it is about to make its group
                    os.kill(self.pid, signum)

    def stop(self, signum: int, *, to_group: bool) -> None:
        self.was_signalled = True
        self.send(signum, to_group=to_group)
        self.send(signal.SIGCONT, to_group=True)  # a stopped process handles no signal

    # Output

    def _last_lines(self) -> list[str]:
        """Of stderr; of stdout if stderr has none."""
        for stream in self.streams:
            stream.drain()
        stdout, stderr = self.streams
        return stderr.tail() or stdout.tail()

    def _expect_traceback(self, traceback: str) -> None:
        self._prints_traceback, lines = True, repeats.frames_of(traceback)
        if any(rank.shown_frames == lines for rank in self._node_ranks.values()):
            self.streams[1].is_repeat = repeats.RepeatedTraceback(lines)
        else:
            self.shown_frames = lines

    def recent_output(self) -> list[str]:
        """The last lines of both streams, the one that spoke last at the end."""
        streams = sorted(self.streams, key=lambda stream: stream.last_output)
        return [line for stream in streams for line in stream.tail()[-10:]]
