"""Follows one rank's progress through its collectives, and fetches its stack in whatever state it is."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable

from dlaunch.collectives.pmi.server import FINALIZE, INIT
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.child_channel import ChildChannel, ChildMessage
from dlaunch.launcher.failure import frames, memory
from dlaunch.launcher.failure.views import Frame, State
from dlaunch.launcher.tasks import in_thread

# The probe needs only its turn at the GIL. This much allows for a busy machine.
_ANSWER_PATIENCE = 1.0
_DUMP_PAUSE = 0.1
_DUMP_LIMIT = 1 << 18


class RankMonitor:
    """Talks to the runner in a Python rank."""

    def __init__(
        self,
        control: socket.socket,
        dumps: int,
        on_report: Callable[[ChildMessage], None],
        on_import: Callable[[ChildMessage], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = ChildChannel(control, self._on_message, self._on_close)
        self._dumps, self._on_report, self._on_import = dumps, on_report, on_import
        self._dump = bytearray()
        self._dump_grew = asyncio.Event()
        self._answered = asyncio.Event()  # each question has its own, since several tasks ask
        self._answered.set()
        self._dumping = asyncio.Lock()
        self._thread = 0
        self._asked = self._loop.time()
        self._sample: ChildMessage = {}
        self.pid = 0
        self.mpi_call: Callable[[], str] = str  # where the process manager sees it wait
        self.runs_mpi: Callable[[], bool] = bool
        self.on_steps: Callable[[ChildMessage], None] = lambda _: None
        self.finished = False  # with the script
        self.has_retired = False  # its threads and exit handlers have ended too, and the probe with them
        self.stack: list[Frame] = []
        self._collective = ""
        self.advanced = self.waiting_since = self._loop.time()
        self.advances = 0
        self.full_shared_memory = ""
        os.set_blocking(dumps, False)
        self._loop.add_reader(dumps, self._read_dump)

    @property
    def has_started(self) -> bool:
        return self._thread != 0

    @property
    def count(self) -> int:
        return int(self._sample.get("count", 0))

    @property
    def collective(self) -> str:
        """The call in which the main thread waits for other ranks, also after the script has ended."""
        mpi_call, is_moving = self.mpi_call(), self._answered.is_set() and self._sample.get("moved")
        return mpi_call if mpi_call == FINALIZE or (mpi_call and not is_moving) else self._collective

    @property
    def wait(self) -> ChildMessage:
        """What the probe knows of that call: see child/probe/waits.py."""
        wait: ChildMessage = self._sample.get("wait", {})
        return wait

    @property
    def torch_call(self) -> ChildMessage | None:
        """The oldest unfinished one, if the last sample was asked for it."""
        return self._sample.get("torch_call")

    @property
    def handling(self) -> ChildMessage | None:
        """The exception that the main thread was in the middle of, at the last sample."""
        return self._sample.get("handling") if self._answered.is_set() else None

    @property
    def threads(self) -> ChildMessage:
        """What they were doing at the last sample: see child/probe/threads.py."""
        threads: ChildMessage = self._sample.get("threads", {})
        return threads

    @property
    def silent_for(self) -> float:
        return 0.0 if self._answered.is_set() else self._loop.time() - self._asked

    def state(self) -> State:
        if self.finished or self.collective == FINALIZE:
            return "finishing"
        if frames.at_debugger(self.stack):
            return "debugger"
        if self.collective:
            return "waiting"
        if not self._thread:
            return "starting"
        return "unresponsive" if self.silent_for >= _ANSWER_PATIENCE else "running"

    def drain(self) -> None:
        self._channel.drain()
        self._read_dump()

    def close(self) -> None:
        self._channel.close()
        self._close_dumps()

    # Asking the probe

    def ask(self, request: bytes = channel.SAMPLE) -> None:
        if self._answered.is_set() and self._channel.is_open:
            self._answered, self._asked = asyncio.Event(), self._loop.time()
            with contextlib.suppress(OSError):
                self._channel.socket.send(request, socket.MSG_DONTWAIT)

    async def sample(self, patience: float = _ANSWER_PATIENCE, request: bytes = channel.SAMPLE) -> bool:
        """False if the rank does not answer."""
        if self.has_retired or self.mpi_call() == FINALIZE:
            return False
        while request != channel.SAMPLE and not self._answered.is_set():
            if not await self._await_answer(patience):
                return False
        self.ask(request)
        return await self._await_answer(patience)

    async def _await_answer(self, patience: float) -> bool:
        answered = self._answered
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(answered.wait(), max(0.001, patience - self.silent_for))
        return answered.is_set()

    def _on_message(self, message: ChildMessage) -> None:
        if message["event"] == "probe":
            self._thread = message["thread"]
        elif message["event"] in ("import", "mislearned"):
            self._on_import(message)
        elif message["event"] == "steps":
            self.on_steps(message)
        elif message["event"] == "sample":
            self._answered.set()
            counted, self._sample = self.count, message
            self._note(frames.build(message["stack"]), message["moved"], counted != self.count)
        else:
            self.finished, self._collective = True, ""
            self.has_retired |= message["event"] == "exit-handlers-ran"
            self._on_report(message)

    def _on_close(self) -> None:
        """It may live on as another program, of which the last sample says nothing."""
        self._collective = ""

    def _note(self, stack: list[Frame], moved: bool, counted: bool) -> None:
        now, found = self._loop.time(), self.wait.get("name", "")
        is_counted = self.wait.get("is_counted", False)
        collective = found if is_counted else frames.collective_in(stack) or found
        # Where nothing counts collectives, a main thread that was in one and has run since has left it.
        runs_python = collective == self._collective and (is_counted or collective == "init_process_group")
        left_one = bool(self._collective) and moved and not runs_python
        if counted or left_one or frames.at_debugger(self.stack):
            self.advanced, self.advances = now, self.advances + 1
        if counted or left_one or not self._collective:
            self.waiting_since = now
        self.stack, self._collective = stack, collective

    # When it cannot answer

    async def force_stack(self, *, unless_stopped: bool = False) -> None:
        answered = self._answered
        async with self._dumping:
            stopped = system.is_stopped(self.pid)
            if stopped and unless_stopped:
                return
            from_outside = stopped or not system.DUMP_SIGNALS
            stack = await in_thread(lambda: frames.from_py_spy(self.pid)) if from_outside else []
            if not stack and self._thread and not self.finished:
                stack = frames.from_dump(await (self._dump_stopped() if stopped else self._dump_running()))
            if not answered.is_set():  # the probe knows more than a stack shows
                # Past its barrier, MPI_Init connects to the peers, which the process manager does not see.
                wait = {"name": INIT} if self.runs_mpi() and frames.imports_mpi(stack) else {}
                self._sample = {**self._sample, "wait": wait, "torch_call": None}
                self._note(stack, moved=stack != self.stack, counted=False)

    async def _dump_running(self) -> str:
        self._dump.clear()
        return await self._await_dump() if system.ask_for_dump(self.pid, self._thread) else ""

    async def _dump_stopped(self) -> str:
        """Wake it for just as long as the dump takes. Its main thread runs nothing but the handler."""
        self._dump.clear()
        if not system.ask_for_dump(self.pid, self.pid, hold=True):
            return ""
        self._send(signal.SIGCONT)
        try:
            return await self._await_dump()
        finally:
            self._send(signal.SIGSTOP)
            for _ in range(100):
                if system.is_stopped(self.pid):
                    break
                await asyncio.sleep(0.01)
            system.ask_for_dump(self.pid, self.pid)

    async def _await_dump(self) -> str:
        """A dump has no end mark, but is written in one go."""
        with contextlib.suppress(asyncio.TimeoutError):
            while True:
                self._dump_grew.clear()
                await asyncio.wait_for(
                    self._dump_grew.wait(), _DUMP_PAUSE if self._dump else _ANSWER_PATIENCE
                )
        return self._dump.decode(errors="replace")

    def crash_stack(self) -> list[Frame]:
        _, crashed, dump = self._dump.decode(errors="replace").rpartition("Fatal Python error")
        return frames.from_dump(dump, crashed=True) if crashed else []

    def _read_dump(self) -> None:
        while self._dumps >= 0:
            try:
                data = os.read(self._dumps, 1 << 16)
            except BlockingIOError:
                return
            if not data:
                self._close_dumps()
                return
            knew = b"error: Bus error" in self._dump
            self._dump[:] = (self._dump + data)[-_DUMP_LIMIT:]
            self._dump_grew.set()
            if not knew and b"error: Bus error" in self._dump:
                self.full_shared_memory = memory.full_shared_memory()
                self._loop.call_later(_DUMP_PAUSE, self._send, signal.SIGBUS)

    def _send(self, signum: int) -> None:
        if self.pid and self._dumps >= 0:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signum)

    def _close_dumps(self) -> None:
        if self._dumps >= 0:
            self._loop.remove_reader(self._dumps)
            os.close(self._dumps)
            self._dumps = -1
