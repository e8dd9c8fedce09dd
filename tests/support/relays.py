"""A node's relay without its agent."""

import asyncio
import contextlib
import queue

from dlaunch.launcher.agent.store.store_relay import StoreRelay
from dlaunch.store.relay.caller import RelayAccess
from dlaunch.store.relay.client import connect_through


class Node(contextlib.ExitStack):
    """It has `ranks` of a world of `world_size`."""

    def __init__(self, url, token, ranks=range(1), world_size=0, has_other_nodes=True):
        super().__init__()
        self.url, self.ranks, self.world_size, errors = url, ranks, world_size, []

        async def start():
            relay = StoreRelay(url, token, errors.append, has_other_nodes=has_other_nodes)
            relay.to_agent = lambda call: call()
            relay.run(lambda _: None)
            return relay

        self.relay = asyncio.run(start())
        self.callback(lambda: _assert_none(errors))
        self.callback(self.relay.close)

    def access(self, rank=None):
        local_rank = 0 if rank is None else self.ranks.index(rank)
        return RelayAccess(self.relay.port, 1, local_rank, len(self.ranks), self.ranks[0], self.world_size)

    def connect(self, rank=None, **options):
        """With no token for the store itself."""
        return self.enter_context(
            connect_through(self.access(rank), self.relay.token, self.url, "", **options)
        )

    def ask(self, question):
        """On the relay's thread."""
        answers = queue.SimpleQueue()
        self.relay.run(lambda relay: answers.put(question(relay)))
        return answers.get(timeout=30)

    def waiting(self):
        """The calls that wait for a key or at a barrier, and that the store knows of."""
        return self.ask(
            lambda relay: (
                sum(len(calls) for request, calls in relay._reads._sent.values() if request.waits)
                + sum(len(meeting.requests) for meeting in relay._barriers._meetings.values())
            )
        )

    def at_barriers(self):
        return self.ask(lambda relay: sum(len(each.ranks) for each in relay._barriers._meetings.values()))


def _assert_none(errors):
    assert errors == []
