"""--preflight on one node: runs the health check's quick checks, in a child of the guardian."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys

from dlaunch.launcher import codec, formatting
from dlaunch.launcher.agent import load
from dlaunch.launcher.agent.attempt import AgentServices
from dlaunch.launcher.agent.interface import PreflightDone
from dlaunch.launcher.child import channel, system
from dlaunch.launcher.errors import EXIT_LAUNCHER
from dlaunch.launcher.events import Notice, Subscriber
from dlaunch.launcher.failure.outcome import Failure, signal_name
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.rendezvous.messages import Node
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import net

# A variable, because it holds the store's token and anyone can read a command line.
_SETTING = "DLAUNCH_PREFLIGHT_SETTING"
# With the agent's own path: the ranks' PYTHONPATH need not lead to dlaunch.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    f"from dlaunch.launcher.health.preflight import main; main({_SETTING!r})"
)
# The checks give up first, since they can say which of them hangs.
_CHECKS_SHARE = 2 / 3
_LOOK_CLOSER = "Run `dlaunch health-check` on that node."
_IF_HUNG = "Look for a stuck driver or file system. If the node is only slow, raise --node-timeout."


@dataclass(frozen=True)
class _Finding:
    name: str
    status: str
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class _Findings:
    checks: list[_Finding]


class _Checker:
    """One run of the program. Its findings have a descriptor of their own: vendors' libraries print."""

    def __init__(self) -> None:
        self.ended: asyncio.Future[int | str] = asyncio.get_running_loop().create_future()
        self.pid = 0

    def started(self, pid: int) -> None:
        self.pid = pid

    def not_started(self, reason: str) -> None:
        self.ended.set_result(reason)

    def exited(self, status: int) -> None:
        self.ended.set_result(status)


class Preflight:
    def __init__(self, services: AgentServices, publish: Subscriber) -> None:
        self._services, self._publish = services, publish
        self._warned: set[str] = set()  # by name, since a warning's figures change from round to round

    async def run(self, node: Node) -> None:
        checks = await self._check(node)
        for check in [check for check in checks if check.status == "warn" and check.name not in self._warned]:
            self._warned.add(check.name)
            text = f"warning: preflight on {node.host}: {check.name}: {check.detail}"
            self._publish(Notice("\n  ".join(filter(None, [text, check.fix]))))
        self._services.post(PreflightDone(_failure(node.host, checks)))

    async def _check(self, node: Node) -> list[_Finding]:
        config, loop = self._services.config, asyncio.get_running_loop()
        limit = config.rendezvous.preflight_timeout
        on_devices = (role for role in config.roles if role.device != "cpu")
        checked = max(on_devices, key=lambda role: role.nproc, default=config)
        setting = {
            "nproc": checked.nproc,
            "device": checked.device,
            "store": self._services.store.url,
            "token": config.store.token,
            # The store's host may reach it over loopback; it is then given another address to advertise.
            "address": node.address if node.address and not net.is_loopback(node.address) else None,
            "log_dir": config.log_dir,
            "time_limit": limit * _CHECKS_SHARE,
        }
        env, deadline = {_SETTING: codec.dumps(setting).decode()}, loop.time() + limit
        ending, findings, output = await self._run_checker(checker := _Checker(), env, limit)
        # A scheduler's signal to the whole job can reach the child before it ignores them.
        while isinstance(ending, int) and -ending in channel.JOB_SIGNALS:
            ending, findings, output = await self._run_checker(
                checker := _Checker(), env, deadline - loop.time()
            )
        with contextlib.suppress(ValueError):
            return codec.loads(_Findings, findings).checks
        if ending is None:
            late = f"did not end within {formatting.duration(limit)}"
            return [await in_thread(lambda: _explain_lateness(checker.pid, late))]
        if isinstance(ending, str):
            how = f"could not be started: {ending}"
        else:
            how = f"were killed by {signal_name(-ending)}" if ending < 0 else f"ended with status {ending}"
        last_line = output.decode(errors="replace").strip().splitlines()[-1:]
        return [_Finding("checks", "fail", ": ".join([how, *last_line]), _LOOK_CLOSER)]

    async def _run_checker(
        self, checker: _Checker, env: dict[str, str], limit: float
    ) -> tuple[int | str | None, bytes, bytes]:
        """Its exit status, or why it did not start, or None if it still runs; its findings; its output."""
        argv = [sys.executable, "-c", _PROGRAM, *sys.path]
        with (
            open(system.anonymous_file("findings"), "rb") as findings,
            open(system.anonymous_file("output"), "rb") as output,
        ):
            fds = {1: output.fileno(), 2: output.fileno(), channel.CONTROL_FD: findings.fileno()}
            self._services.spawner.spawn_program(checker, argv, env, fds)
            await asyncio.wait([checker.ended], timeout=limit)
            findings.seek(0)
            output.seek(max(0, os.fstat(output.fileno()).st_size - 4096))
            return checker.ended.result() if checker.ended.done() else None, findings.read(), output.read()


def _explain_lateness(pid: int, late: str) -> _Finding:
    if pid and load.wanting_a_core({"checks": pid}):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)  # or they would count as the load
        if (waiting := load.waiting_share()) >= load.CONTENDED:
            return _Finding(load.CHECK, "warn", load.describe(waiting, f"the checks {late}"), load.FIX)
    return _Finding("checks", "fail", late, _IF_HUNG)


def _failure(host: str, checks: list[_Finding]) -> Failure | None:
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
