"""--preflight on one node: the quick checks, in a child of the guardian, whenever the rendezvous asks."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import sys
from collections.abc import Awaitable, Callable

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.agent.narrator import Narrator
from dlaunch.launcher.agent.spawner import Spawner, SpawnError
from dlaunch.launcher.agent.waits import unless_set
from dlaunch.launcher.child.channel import JOB_SIGNALS
from dlaunch.launcher.config.job import JobConfig
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.failure.outcome import Failure, signal_name
from dlaunch.launcher.health.findings import Check
from dlaunch.launcher.health.preflight_child import REPORT_MARK, SETTING, Result
from dlaunch.launcher.rendezvous.messages import Node

# With the agent's own path: the ranks' PYTHONPATH need not lead to dlaunch.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from dlaunch.launcher.health.preflight_child import main; main()"
)
# The checks give up first, since they can say which of them hangs.
_CHECKS_SHARE = 2 / 3
_OUTPUT_KEPT = 1 << 20
_LOOK_CLOSER = "Run `dlaunch health-check` on that node."
_IF_HUNG = "Look for a stuck driver or file system. If the node is only slow, raise --node-timeout."


class Preflight:
    """`clear` removes what the last attempt left, which may hold memory and devices."""

    def __init__(
        self,
        config: JobConfig,
        spawner: Spawner,
        narrator: Narrator,
        clear: Callable[[], Awaitable[None]],
    ) -> None:
        self._config, self._spawner, self._narrator, self._clear = config, spawner, narrator, clear
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._superseded = asyncio.Event()
        self._warned: set[str] = set()

    async def run(self, node: Node, store_url: str, report: Callable[[Failure | None], None]) -> None:
        """A later call ends this one, which then reports nothing."""
        self._superseded.set()
        superseded = self._superseded = asyncio.Event()
        self._narrator.checking()
        async with self._turn:
            await self._clear()
            checks = await unless_set(superseded, self._examine(node, store_url))
            await self._spawner.sweep()
        if checks is not None:
            self._warn(checks)
            report(_failure(node.host, checks))

    async def _examine(self, node: Node, store_url: str) -> list[Check]:
        config, limit = self._config, self._config.rendezvous.check_limit
        # The store's host may reach it over loopback; it is then given another address to advertise.
        is_routable = node.address and not ipaddress.ip_address(node.address).is_loopback
        setting = {
            "nproc": config.nproc,
            "device": config.device,
            "store": store_url,
            "token": config.store.token,
            "address": node.address if is_routable else None,
            "log_dir": config.log_dir,
            "time_limit": limit * _CHECKS_SHARE,
        }
        env, deadline = {SETTING: codec.dumps(setting).decode()}, self._loop.time() + limit

        def broke(detail: str, fix: str = _LOOK_CLOSER) -> list[Check]:
            return [Check("checks", node.host, "fail", detail, fix)]

        try:
            status, output = await self._run_child(env, deadline)
            # A scheduler's signal to the whole job can reach the child before it ignores them.
            while status is not None and -status in JOB_SIGNALS:
                status, output = await self._run_child(env, deadline)
        except SpawnError as error:
            return broke(f"could not be started: {error}")
        _, marked, report = output.rpartition(REPORT_MARK)
        if marked:
            with contextlib.suppress(ValueError):
                return codec.loads(Result, report.partition(b"\n")[0]).checks
        if status is None:
            return broke(f"did not end within {formatting.duration(limit)}", _IF_HUNG)
        ending = f"were killed by {signal_name(-status)}" if status < 0 else f"ended with status {status}"
        return broke(": ".join([ending, *output.decode(errors="replace").strip().splitlines()[-1:]]))

    async def _run_child(self, env: dict[str, str], deadline: float) -> tuple[int | None, bytes]:
        """Its exit status, or None if it still runs at the deadline, and its output."""
        ended: asyncio.Future[int] = self._loop.create_future()
        output = bytearray()
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)

        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                output.extend(os.read(ours, _OUTPUT_KEPT))
                del output[:-_OUTPUT_KEPT]

        # Our copy of their end stays open, so the reader never spins on the end of the file.
        self._loop.add_reader(ours, read)
        try:
            argv = [sys.executable, "-c", _PROGRAM, *sys.path]
            started = self._spawner.spawn_helper(argv, env, {1: theirs, 2: theirs}, ended.set_result)
            await asyncio.wait([started], timeout=deadline - self._loop.time())
            if started.done():
                started.result()
                await asyncio.wait([ended], timeout=deadline - self._loop.time())
            read()
        finally:
            self._loop.remove_reader(ours)
            os.close(ours)
            os.close(theirs)
        return ended.result() if ended.done() else None, bytes(output)

    def _warn(self, checks: list[Check]) -> None:
        """By name, since a warning's figures change from one attempt to the next."""
        new = [check for check in checks if check.status == "warn" and check.name not in self._warned]
        self._warned.update(check.name for check in new)
        for check in new:
            text = f"warning: preflight on {check.host}: {check.name}: {check.detail}"
            self._narrator.note(["\n  ".join(filter(None, [text, check.fix]))])


def _failure(host: str, checks: list[Check]) -> Failure | None:
    failed = [check for check in checks if check.status == "fail"]
    if not failed:
        return None
    first, *others = (f"{check.name}: {check.detail}" for check in failed)
    return Failure(
        "startup",
        f"{host} failed its preflight: {first}",
        EXIT_LAUNCHER,
        host,
        detail="\n".join(others),
        hint="\n  ".join(dict.fromkeys(check.fix for check in failed if check.fix)),
        retry=False,
    )
