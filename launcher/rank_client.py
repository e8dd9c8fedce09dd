"""How a rank of one of dlaunch's own programs talks to its job's agents."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dlaunch.collectives.environment import NODE_MARK, JobEnvironment
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.store.housekeeping import connect_with_reserve


class RankClient:
    def __init__(self, job: JobEnvironment) -> None:
        job_prefix, self.run, self.attempt = job.key_prefix.rsplit("/", 2)
        self.job_store = connect_with_reserve(job.store_url, token=job.token).prefixed(job_prefix)
        self.node_id = os.environ[NODE_MARK]

    def publish(self, text: str, other_nodes: Sequence[str] = ()) -> None:
        """As a `Message` event of this node, and of those others. It returns once this node has it."""
        queries.tell(self.job_store, other_nodes, Query("message", text))
        queries.ask(self.job_store, [self.node_id], Query("message", text))

    def stop_job(self, who: str) -> None:
        queries.ask(self.job_store, [self.node_id], Query("stop", who))
