"""`dlaunch stop`."""

from __future__ import annotations

import getpass
import os
import time
from collections.abc import Mapping
from typing import Any

import click

from dlaunch.launcher.cli import job_commands
from dlaunch.launcher.control import display, snapshot
from dlaunch.launcher.control.client import Contact, reach
from dlaunch.launcher.control.errors import ControlError, OutOfReach
from dlaunch.launcher.control.lookup import Target, find
from dlaunch.launcher.rendezvous import queries
from dlaunch.launcher.rendezvous.queries import Query
from dlaunch.store import StoreUnavailable

_POLL = 0.1
_ROLL_CALL = 3.0
_FIRST_PATIENCE = 2.0
_NODES_ASKED = 8
_LAST_WORDS = 5.0  # from the job's end until its agents have written their records and gone


def command() -> click.Command:
    about = "End a job as TERM would, giving its ranks their --grace, and wait until it has ended."
    return job_commands.build("stop", _stop, about)


def _stop(values: Mapping[str, Any]) -> int:
    target = find(values)
    try:
        with reach(target) as contact:
            stopped = bool(contact.nodes) and _stop_and_wait(target, contact)
        problem = "none of its nodes answers"
    except OutOfReach as error:
        stopped, problem = False, str(error) or "it has no store yet"
    if stopped:
        _wait_for_agents(target)
        click.echo(display.harmless(f"job {contact.job_id} has ended"))
        return 0
    job = snapshot.take(target) if target.run is None else _recorded(target)
    if not job.is_over:
        raise OutOfReach(f"cannot stop job {job.job_id}: {problem}")
    click.echo(display.harmless(f"nothing to stop: job {job.job_id} {display.headline(job)}"))
    return 0


def _recorded(target: Target) -> snapshot.Snapshot:
    target = target.reread()
    assert target.run is not None
    return snapshot.of_record(target.run, target.now)


def _stop_and_wait(target: Target, contact: Contact) -> bool:
    try:
        if not _deliver(contact):
            return _is_done(contact)
        job_commands.say(f"stopping job {contact.job_id}; its ranks have their --grace to save")
        return _wait(contact)
    except StoreUnavailable as error:
        # A store that a node serves goes with the job. Silence may be the network, and Redis may be back.
        has_gone = error.reason in ("gone", "refused") and contact.store.startswith("tcp://")
        if not has_gone and not (target.run and _recorded(target).is_over):
            raise
        return True


def _deliver(contact: Contact) -> bool:
    """One node is enough. The others are asked only if the first is silent."""
    first, *rest = sorted(contact.nodes, key=lambda node_id: node_id not in contact.control_keys)
    query = Query("stop", _asker())
    answers = contact.ask([first], query, _FIRST_PATIENCE if rest else contact.patience)
    if not answers and rest:
        answers = contact.ask(rest[-_NODES_ASKED:], query, contact.patience)
    if answers and all(view.refusal for view in answers.values()):
        raise ControlError(f"job {contact.job_id} did not stop: {next(iter(answers.values())).refusal}")
    return bool(answers)


def _wait(contact: Contact) -> bool:
    """The grace may be of any length, so wait for as long as some node is there to see it out."""
    called = time.monotonic()
    while not _is_done(contact):
        time.sleep(_POLL)
        if time.monotonic() - called > _ROLL_CALL:
            if not queries.ask(contact.keys, list(contact.nodes), Query("progress"), _ROLL_CALL):
                return _is_done(contact) or not any(node.ranks for node in contact.nodes.values())
            called = time.monotonic()
    return True


def _is_done(contact: Contact) -> bool:
    before, plan = contact.plan, queries.read_state(contact.keys)
    if plan is None or plan == before:
        return False
    return plan.phase == "done" or (before is not None and before.phase != "done" and plan.run != before.run)


def _wait_for_agents(target: Target) -> None:
    """So that the next command sees the verdict, and the next launch finds the port free."""
    deadline = time.monotonic() + _LAST_WORDS
    while (target := target.reread()).run and time.monotonic() < deadline:
        if not any(
            node.seems_alive(target.now) or node.entry.process.is_alive() for node in target.run.nodes
        ):
            return
        time.sleep(_POLL)


def _asker() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{os.uname().nodename}"
