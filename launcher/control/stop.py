"""Asks a job to stop or to restart, and waits until it has."""

from __future__ import annotations

import contextlib
import getpass
import os
import time
from collections.abc import Callable
from typing import Literal

from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import JobClient, JobUnreachable, connect_to
from dlaunch.launcher.control.lookup import ControlError, FoundJob, NoSuchJob
from dlaunch.launcher.rendezvous import queries, wire
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.store import StoreUnavailable

_POLL = 0.1
_LIVENESS_CHECK = 3.0
_FIRST_TIMEOUT = 2.0
_NODES_ASKED = 8
_NODES_READ_PER_SECOND = 10_000  # the state lists them all
_EXIT_TIMEOUT = 5.0  # from the job's end until its agents have written their records and gone


def stop(found: FoundJob, say: Callable[[str], None]) -> str:
    """Returns what became of the job. `say` is told when the wait begins."""
    try:
        with connect_to(found) as client:
            stopped = bool(client.nodes) and _stop_and_wait(found, client, say)
        problem = "none of its nodes answers"
    except JobUnreachable as error:
        stopped, problem = False, str(error) or "it has no store yet"
    if stopped:
        wait_for_agents(found)
        return f"job {client.job_id} has ended"
    job = snapshot.take(found) if found.run is None else _recorded(found)
    if not job.is_over:
        raise JobUnreachable(f"cannot stop job {job.job_id}: {problem}")
    return f"nothing to stop: job {job.job_id} {display.headline(job)}"


def restart(found: FoundJob, say: Callable[[str], None]) -> str:
    if found.run and (job := _recorded(found)).is_over:
        raise NoSuchJob(f"job {job.job_id} {display.headline(job)}; see: dlaunch status {job.job_id}")
    with connect_to(found) as client:
        before = client.state
        if before is None or before.phase != "run":
            raise ControlError(f"job {client.job_id} has no ranks running now, so there are none to restart")
        if not _deliver(client, "restart"):
            raise JobUnreachable(f"cannot restart job {client.job_id}: none of its nodes answers")
        say(f"restarting job {client.job_id}{' after its next commit' if before.stable else ''}")

        def has_moved_on(_: JobClient) -> bool:
            state = wire.read_state(client.store)
            return state is None or state.phase == "done" or state.key_prefix != before.key_prefix

        with contextlib.suppress(StoreUnavailable):  # it has gone with the job
            after = wire.read_state(client.store) if _wait(client, has_moved_on) else None
            if after and after.run == before.run and after.attempt > before.attempt:
                step = f", after step {after.resume.commit.step}" if after.resume else ""
                return f"job {client.job_id} has begun attempt {after.attempt + 1}{step}"
    raise NoSuchJob(f"job {client.job_id} ended before it could restart")


def _recorded(found: FoundJob) -> snapshot.Snapshot:
    found = found.reread()
    assert found.run is not None
    return snapshot.of_record(found.run, found.now)


def _stop_and_wait(found: FoundJob, client: JobClient, say: Callable[[str], None]) -> bool:
    try:
        if not _deliver(client, "stop"):
            return _is_done(client)
        say(f"stopping job {client.job_id}; its ranks have their --grace to save")
        return _wait(client, _is_done) or not any(node.ranks for node in client.nodes.values())
    except StoreUnavailable as error:
        # A store that a node serves goes with the job. Silence may be the network, and Redis may be back.
        has_gone = error.reason in ("gone", "refused") and client.address.startswith("tcp://")
        if not has_gone and not (found.run and _recorded(found).is_over):
            raise
        return True


def _deliver(client: JobClient, kind: Literal["stop", "restart"]) -> bool:
    """One node is enough. The others are asked only if the first is silent."""
    able = [node_id for node_id, node in client.nodes.items() if node.ranks or kind == "stop"]
    first, *rest = sorted(able, key=lambda node_id: node_id not in client.control_keys)
    query = Query(kind, _user_at_host() if kind == "stop" else os.urandom(6).hex())
    answers = client.ask([first], query, _FIRST_TIMEOUT if rest else client.timeout)
    if not answers and rest:
        answers = client.ask(rest[-_NODES_ASKED:], query, client.timeout)
    while busy := [node_id for node_id, view in answers.items() if view.ask_again]:
        answers = client.ask(busy, query, client.timeout)
    if answers and all(view.refusal for view in answers.values()):
        raise ControlError(f"job {client.job_id} did not {kind}: {next(iter(answers.values())).refusal}")
    return bool(answers)


def _wait(client: JobClient, is_over: Callable[[JobClient], bool]) -> bool:
    """The grace may be of any length, so wait for as long as some node is there to see it out."""
    checked, nodes = time.monotonic(), list(client.nodes)
    while not is_over(client):
        time.sleep(max(_POLL, len(nodes) / _NODES_READ_PER_SECOND))
        if time.monotonic() - checked > _LIVENESS_CHECK:
            groups = filter(None, (nodes[:_NODES_ASKED], nodes[_NODES_ASKED:]))
            if not any(queries.ask(client.store, ids, Query("progress"), _LIVENESS_CHECK) for ids in groups):
                return is_over(client)
            checked = time.monotonic()
    return True


def _is_done(client: JobClient) -> bool:
    before, state = client.state, wire.read_state(client.store)
    if state is None or state == before:
        return False
    return state.phase == "done" or (
        before is not None and before.phase != "done" and state.run != before.run
    )


def wait_for_agents(found: FoundJob) -> None:
    """So that the next command sees the verdict, and the next launch finds the port free."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    while (found := found.reread()).run and time.monotonic() < deadline:
        if not any(node.seems_alive(found.now) or node.entry.process.is_alive() for node in found.run.nodes):
            return
        time.sleep(_POLL)


def _user_at_host() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{os.uname().nodename}"
