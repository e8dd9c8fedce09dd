"""Tells when a firewall keeps this node's ranks from another's. No rank waits for any of it.

As an attempt begins, each node tries a free port of the next node's agent, and warns if it is blocked. From
then on it looks at its ranks' connections only when the kernel has counted a setback. A blocked port ends the
attempt only if a rank here is seen to need it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools

from dlaunch.launcher.agent.attempt import AgentServices, Attempt
from dlaunch.launcher.agent.interface import AttemptFault
from dlaunch.launcher.agent.monitors.port_probe import Finding, PortProbe
from dlaunch.launcher.agent.status import connections, rank_status
from dlaunch.launcher.tasks import in_thread
from dlaunch.store import StoreError, net

_PERIOD, _LONGEST_PERIOD = 1.5, 10.0
_LOOKS_PER_SECOND = 10  # of all nodes together, since each may ask node 0


class _HangUp(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.close()


class PortMonitor:
    def __init__(self, services: AgentServices, attempt: Attempt, node_id: str) -> None:
        self._attempt, self._post = attempt, services.post
        self._probe = PortProbe(services, attempt.assignment, node_id)

    async def run(self) -> None:
        listener = net.listen("", 0)
        port = listener.getsockname()[1]
        with contextlib.closing(await asyncio.get_running_loop().create_server(_HangUp, sock=listener)):
            self._attempt.agent_ports.add(port)
            try:
                with contextlib.suppress(StoreError):  # the rendezvous judges the store
                    if blocked := await in_thread(lambda: self._probe.try_next_node(port)):
                        self._post(AttemptFault(blocked.as_evidence()))
                        await in_thread(lambda: self._probe.warn(blocked))
                await self._watch()
            finally:
                self._attempt.agent_ports.discard(port)

    async def _watch(self) -> None:
        attempt = self._attempt
        seen, looks_again = connections.setbacks(), False
        shortest = period = max(_PERIOD, attempt.assignment.nnodes / _LOOKS_PER_SECOND)
        await asyncio.sleep(
            (shortest - _PERIOD) * attempt.assignment.node_rank / attempt.assignment.nnodes
        )  # in turn
        while not attempt.is_stopping:
            await asyncio.sleep(period)
            if not looks_again and connections.setbacks() <= seen:
                period = shortest
                continue
            with contextlib.suppress(StoreError):
                looks_again = await self._examine()
            seen = connections.setbacks()  # with our own tries
            # The counters are the whole machine's, and may never rest.
            period = max(shortest, min(1.2 * period, _LONGEST_PERIOD))

    async def _examine(self) -> bool:
        """Whether a rank may yet come to wait for a connection that it has begun."""
        attempt = self._attempt
        pids = {rank.number: rank.pid for rank in attempt.ranks.values() if rank.is_running}
        findings = await in_thread(lambda: self._probe.look(pids)) if pids else []
        for finding in findings:
            is_needed = await self._is_needed(finding)
            if attempt.is_stopping:
                return False
            if is_needed:
                # Only a link that has worked in this job may work again.
                self._post(AttemptFault(finding.blocked.as_cause(retry=attempt.assignment.attempt > 0)))
                return False
            await in_thread(functools.partial(self._probe.warn, finding.blocked))
        return any(finding.cut_off for finding in findings)

    async def _is_needed(self, finding: Finding) -> bool:
        """A port of the script's own choice may only be for metrics, unless the rank is held up."""
        ranks = finding.cut_off
        if finding.is_master_port or (ranks and finding.blocked.free_ports):
            return True
        views = await rank_status.fresh_views(self._attempt, stacks=True) if ranks else []
        return any(view.rank in ranks and view.state == "waiting" for view in views)
