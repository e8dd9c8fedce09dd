"""What a node that waits in vain says of addresses and firewalls. The others may just be late."""

from __future__ import annotations

import socket

from dlaunch.launcher.config.job import StoreChoice
from dlaunch.launcher.rendezvous.messages import Node
from dlaunch.store import StoreUnavailable
from dlaunch.store.address import StoreAddress

_PROBE_SECONDS = 1.0
_SELF_NAMING = "If each node names itself, each waits alone"


def if_alone(choice: StoreChoice, node: Node, *, on_loopback: bool) -> str:
    """For the node that serves the store."""
    address = StoreAddress.parse(choice.url or "")
    if node.claimed_rank:
        fact = f"{node.host} is node {node.claimed_rank}, yet it serves the store"
        fix = "give every node the address of node 0"
    else:
        fact, fix = f"{node.host} serves the store", f"give the other nodes the real address of {node.host}"
    fact += f", since {choice.named_by} names this machine itself ({address.host})."
    if on_loopback:
        return (
            f"{fact}\nIt listens on loopback only, where no other machine reaches it.\n"
            f"{_SELF_NAMING}: give all of them the real address of one."
        )
    return f"{fact}\n{_SELF_NAMING}: {fix}.\n{_open_port(choice, 'the other nodes', node.host)}"


def as_first_node(choice: StoreChoice, node: Node) -> str:
    """For node 0, when the address is none of its own."""
    host = StoreAddress.parse(choice.url or "").host
    return (
        f"{node.host} listens for the others on all its addresses, in case {host} stands for it.\n"
        f"{_SELF_NAMING}: give the other nodes an address that leads to {node.host}.\n"
        + _open_port(choice, "the other nodes", node.host)
    )


def of_chosen_port(choice: StoreChoice, node: Node) -> str:
    """For a node that serves the store by a scheduler's choice, so that no address can be wrong."""
    return _open_port(choice, "the other nodes", node.host)


def of_own_address(choice: StoreChoice, node: Node) -> str:
    """For a node that was told not to serve."""
    host = StoreAddress.parse(choice.url or "").host
    return (
        f"{choice.named_by} names {node.host} itself ({host}), where is_host=0 forbids serving the store.\n"
        f"{_SELF_NAMING}: give every node the address of the one with is_host=1."
    )


def of_failure(choice: StoreChoice, node: Node, error: StoreUnavailable) -> str:
    """For a store on another machine. It may block for a moment."""
    address = StoreAddress.parse(choice.url or "")
    host, port, usual = address.host, address.port, choice.usual_port
    if error.reason not in ("refused", "unreachable"):
        return ""
    if error.reason == "refused":
        fact = f"If the store on {host} has started, a firewall rejects port {port}.\n"
    elif _answers(host, port):  # it is the store that is silent
        return ""
    elif usual and usual != port and _answers(host, usual):
        fact = f"{host} answers on port {usual} but not on {port}, so a firewall blocks that port.\n"
    else:
        fact = ""
    return fact + _open_port(choice, node.host, host)


def _open_port(choice: StoreChoice, source: str, target: str) -> str:
    port, usual = StoreAddress.parse(choice.url or "").port, choice.usual_port
    beside = f": dlaunch needs it beside MASTER_PORT ({usual})" if usual and usual != port else ""
    return f"Any firewall must let {source} reach TCP port {port} of {target}{beside}."


def _answers(host: str, port: int) -> bool:
    """A refusal is an answer too."""
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
