"""How long a silence must be before it counts, so that neither the job's size nor its store loses a node.

The node timeout is the one setting that adapts: heartbeats, and all that is counted in them, follow from it.
The coordinator lengthens it first and then tells the nodes, so none is ever slower than it is thought to be.
"""

from __future__ import annotations

import dataclasses
import math

from dlaunch.launcher import formatting
from dlaunch.launcher.rendezvous.messages import HEARTBEATS_PER_TIMEOUT, Node, RendezvousConfig

# Of all nodes together. They take about a fifth of a core, which leaves time for a change of phase.
HEARTBEATS_PER_SECOND = 1000
_STEP = 5.0  # so that a job which grows changes its pace seldom
_SMALL_JOB = 200  # nodes; it is not held back in anything
# How often all nodes may be involved in one thing, such as a commit or a search for a stall.
_NODES_PER_SECOND = 200


def is_small(nodes: int) -> bool:
    return nodes <= _SMALL_JOB


def paced(config: RendezvousConfig, nodes: int, at_least: float = 0) -> RendezvousConfig:
    """With a node timeout that so many nodes can keep."""
    needed = nodes * HEARTBEATS_PER_TIMEOUT / HEARTBEATS_PER_SECOND
    if not is_small(nodes) and needed > config.node_timeout:
        at_least = max(at_least, _STEP * math.ceil(needed / _STEP))
    return dataclasses.replace(config, node_timeout=at_least) if at_least > config.node_timeout else config


def round_seconds(nodes: int) -> float:
    """The least time between two things in which all nodes take part, unless the user has asked for more."""
    return 0 if is_small(nodes) else nodes / _NODES_PER_SECOND


def explain(given: RendezvousConfig, used: RendezvousConfig, node: Node) -> str:
    reason = "so that the store and the coordinator keep up with the heartbeats of so many nodes"
    if used.node_timeout == node.failover_seconds:
        reason = "to outlast a failover of Redis, which begins after its Sentinels' down-after-milliseconds"
    before, after = (formatting.duration(config.node_timeout) for config in (given, used))
    return f"--node-timeout is raised from {before} to {after}, {reason}"
