"""Starts the monitors that an attempt needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.interface import Action
from dlaunch.launcher.agent.monitors.slow_monitor import SlowMonitor
from dlaunch.launcher.agent.monitors.stall_monitor import StallMonitor
from dlaunch.launcher.agent.status.work_monitor import WorkMonitor
from dlaunch.launcher.child import system
from dlaunch.launcher.tasks import Tasks
from dlaunch.store import net


class Monitors:
    def __init__(self, services: AgentServices, work: WorkMonitor, publish: Callable[[Action], None]) -> None:
        self._services, self._work, self._publish = services, work, publish
        self._slow: dict[str, SlowMonitor] = {}  # by role; they remember earlier attempts

    def watch_ranks(self, attempt: Attempt, until_halt: Tasks) -> None:
        services = self._services
        for world in attempt.worlds:
            slow = self._slow.setdefault(world.role, SlowMonitor(services, self._work, self._publish))
            attempt.tasks.start(slow.run(attempt, world))
            until_halt.start(StallMonitor(services, attempt, world).run())

    def watch_firewalls(self, attempt: Attempt, node_id: str) -> None:
        if self._services.config.watch_ports and system.IS_LINUX and attempt.assignment.nnodes > 1:
            attempt.tasks.start(self._watch_ports(attempt, node_id))

    async def _watch_ports(self, attempt: Attempt, node_id: str) -> None:
        if not net.is_loopback(attempt.assignment.address):  # else all nodes are on this machine
            from dlaunch.launcher.agent.monitors.port_monitor import PortMonitor

            with contextlib.suppress(OSError):  # the job can do without it
                await PortMonitor(self._services, attempt, node_id).run()
