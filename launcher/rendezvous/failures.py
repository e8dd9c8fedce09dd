"""The failures that the rendezvous itself reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from dlaunch.launcher import formatting
from dlaunch.launcher.errors import EXIT_LAUNCHER, EXIT_TIMEOUT, EXIT_USAGE
from dlaunch.launcher.failure.outcome import Failure
from dlaunch.launcher.rendezvous.messages import PROTOCOL, Node, RendezvousConfig, VersionMismatch
from dlaunch.launcher.rendezvous.state import JobState

_OUTLIVING_STORE = (
    "To survive the loss of any node, keep the store elsewhere: Redis, or `dlaunch store serve`."
)
_FAILED_SHOWN = 4
_DEVICE_HINT = (
    "Each node counts its own devices, and takes the CPU if it has too few. "
    "With --device gpu or xpu it says what it lacks; --device cpu runs anywhere."
)


def _conflict(message: str, host: str, hint: str) -> Failure:
    return Failure("startup", message, EXIT_USAGE, host, hint=hint, retry=False)


def settings_conflict(state: JobState, node: Node) -> Failure | None:
    if state.settings == node.settings:
        return None
    for name in sorted({**state.settings, **node.settings}, key=lambda name: name != "--roles"):
        if (ours := state.settings.get(name)) != (theirs := node.settings.get(name)):
            message = f"nodes disagree on {name}: {state.host} has {ours}, {node.host} has {theirs}"
            if name != "--device":
                return _conflict(message, node.host, f"Give every node the same {name}.")
            reasons = _why_cpu((state.host, state.why_cpu), (node.host, node.why_cpu.get("", "")))
            return _conflict(message, node.host, reasons + _DEVICE_HINT)
    return None


def device_conflict(role: str, first: Node, second: Node) -> Failure:
    found = ", ".join(f"{node.host} has {node.devices.get(role)}" for node in (first, second))
    hint = "Each node counts its own devices, and takes the CPU if it has too few. Give the role a device."
    reasons = _why_cpu(*((node.host, node.why_cpu.get(role, "")) for node in (first, second)))
    return _conflict(f"nodes disagree on the device of {role}: {found}", second.host, reasons + hint)


def _why_cpu(*notices: tuple[str, str]) -> str:
    """A node says its own only once an attempt begins."""
    return "".join(f"On {host}, {notice}\n" for host, notice in notices if notice)


def rank_conflict(first: Node, second: Node) -> Failure:
    message = f"--node-rank {first.claimed_rank} is claimed by both {first.host} and {second.host}"
    return _conflict(message, second.host, "Give each node its own --node-rank, or leave it out on all.")


def protocol_conflict(host: str, other: VersionMismatch) -> Failure:
    message = (
        f"nodes disagree on the protocol version: {host} has {PROTOCOL}, {other.host} has {other.protocol}"
    )
    return _conflict(message, other.host, "Install the same version of dlaunch on every node.")


def join_timeout(config: RendezvousConfig, state: str, hint: str = "") -> Failure:
    """`state` is the text of the last `Waiting`."""
    state, _, advice = state.partition("\n")
    message = f"gave up waiting after {formatting.duration(config.join_timeout)}: {state}"
    hint = hint or "Start the missing nodes with the same --store and --job-id, or raise --join-timeout."
    return Failure("startup", message, EXIT_TIMEOUT, hint=f"{advice}\n{hint}".lstrip(), retry=False)


def stays_out(failure: Failure) -> str:
    lines = [f"warning: {failure.message}", *failure.detail.splitlines(), failure.hint]
    return "\n  ".join(filter(None, [*lines, "The job goes on without that node."]))


def too_few_passed(failed: Sequence[Failure], passed: int, config: RendezvousConfig) -> Failure:
    first, *others = failed
    lines = [*first.detail.splitlines(), *(other.message for other in others[:_FAILED_SHOWN])]
    if rest := [str(other.host) for other in others[_FAILED_SHOWN:]]:
        lines.append(f"also failed: {formatting.some(rest)}")
    if passed or others:
        lines.append(f"{formatting.count(passed, 'node')} passed, and the job needs {config.min_nodes}")
    hints = dict.fromkeys(failure.hint for failure in failed[: _FAILED_SHOWN + 1])
    return dataclasses.replace(first, detail="\n".join(lines), hint="\n  ".join(filter(None, hints)))


def node_lost(host: str, config: RendezvousConfig) -> Failure:
    message = f"node {host} was lost: nothing heard from it for {formatting.duration(config.node_timeout)}"
    hint = (
        "Its launcher died, or its machine or link is down. --nnodes MIN:MAX with --max-restarts carries on."
    )
    return Failure("node-lost", message, EXIT_LAUNCHER, host, hint=hint)


def node_left(host: str) -> Failure:
    message = f"node {host} was lost: it was out of touch for too long, and stopped its ranks"
    return Failure("node-lost", message, EXIT_LAUNCHER, host, hint="Check its link to the store.")


def never_stopped(host: str, seconds: float) -> Failure:
    message = f"node {host} was lost: its ranks had not ended {formatting.duration(seconds)} after the halt"
    hint = "Look there for a stopped or stuck process (state T or D in ps)."
    return Failure("node-lost", message, EXIT_LAUNCHER, host, hint=hint)


def with_store(failure: Failure) -> Failure:
    """For the end of the node that serves the store."""
    hint = f"{failure.hint} This node served the store. {_OUTLIVING_STORE}"
    return dataclasses.replace(failure, hint=hint.strip())


def dropped(host: str) -> Failure:
    message = f"the job went on without {host}, which had been silent for too long"
    return Failure("node-lost", message, EXIT_LAUNCHER, host, hint="Start it again to rejoin.", retry=False)


def store_lost(node: Node, reason: str, hint: str = "") -> Failure:
    """For all that this node knows, the others still reach it."""
    return _store_failure(node, node.host, reason, hint)


def store_stopped(node: Node) -> Failure:
    if node.store_host:
        return _store_failure(node, None, "that node's launcher has ended", "")
    hint = "`dlaunch store serve` keeps nothing across a restart. Redis does, with `appendonly yes`."
    return _store_failure(node, None, "its server has stopped", hint)


def store_emptied(node: Node) -> Failure:
    hint = (
        "It was restarted without its latest data, or flushed, or it evicts keys. "
        "Give Redis `appendonly yes` and `maxmemory-policy noeviction`."
    )
    return _store_failure(node, None, "it no longer has the job's keys", hint)


def store_rolled_back(node: Node) -> Failure:
    hint = "Its master went while no replica was following, or came back empty. Keep a second replica."
    return _store_failure(node, None, "Redis has lost changes that it had confirmed", hint)


def store_frozen(node: Node, seconds: float) -> Failure:
    reason = f"that node was frozen for {formatting.duration(seconds)}, and other nodes gave up"
    return _store_failure(node, None, reason, "A larger --node-timeout outlasts such a pause.")


def _store_failure(node: Node, host: str | None, reason: str, hint: str) -> Failure:
    place, remedy = (f" on {node.store_host}", _OUTLIVING_STORE) if node.store_host else ("", "")
    message = f"{host or 'the job'} lost the store{place}: {reason}"
    return Failure("store-lost", message, EXIT_LAUNCHER, host, hint=f"{hint} {remedy}".strip(), retry=False)
