"""Which job the user means: one from their own records, or the one at a store that they name."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import field

from dlaunch.launcher.errors import EXIT_LAUNCHER, RequestError
from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.record import archive, retention
from dlaunch.launcher.record.archive import Run
from dlaunch.launcher.record.entry import Secret
from dlaunch.store.address import StoreAddress
from dlaunch.store.errors import DlaunchError, StoreError
from dlaunch.store.token import find_token

EXIT_NO_JOB = 1
_RECENT = 10


class ControlError(DlaunchError):
    """A command could not do as asked."""

    exit_code = EXIT_LAUNCHER


class NoSuchJob(ControlError):
    """No job has that id, or it is not running."""

    exit_code = EXIT_NO_JOB


@dataclass(frozen=True)
class JobSelector:
    """With neither an id nor a store, it is the user's one running job."""

    job_id: str = ""
    store: str = field(default="", repr=False)
    token_file: str | None = None
    no_auth: bool = False


@dataclass(frozen=True)
class FoundJob:
    job_id: str  # empty: whichever job serves the named store
    now: float  # by the records' clock
    run: Run | None = None
    others: list[Run] = field(default_factory=list)  # that answer to the same id, newest first
    named_store: Secret | None = None

    def reread(self) -> FoundJob:
        """The same run, as its record stands now."""
        if self.run is None:
            return self
        stem = self.run.last.stem
        folder = os.path.dirname(stem)
        same = (run for run in archive.read_runs(folder) if any(node.stem == stem for node in run.nodes))
        return dataclasses.replace(self, run=next(same, self.run), now=archive.clock(os.path.dirname(folder)))


class NoSingleJob(DlaunchError):
    """Several jobs are running, or none is. `runs` are those, or else the most recent."""

    def __init__(self, runs: Sequence[Run], now: float, *, running: bool) -> None:
        super().__init__("several jobs are running" if running else "no job of yours is running")
        self.runs, self.now, self.running = runs, now, running


def find(selector: JobSelector) -> FoundJob:
    (job_id, _, node_id), named = selector.job_id.partition("/"), _named_store(selector)
    runs, now, where = own_runs(job_id)
    if node_id:  # one run, as `dlaunch list` names it
        runs = [run for run in runs if any(node.entry.view.id.startswith(node_id) for node in run.nodes)]
        if not runs:
            raise NoSuchJob(f"there is no record of job {selector.job_id} {where}; see: dlaunch list")
        return FoundJob(runs[0].job_id, now, runs[0])
    if named:
        runs = [run for run in runs if _is_at(run, named.url)]
    running = _running(runs, now)
    if len(running) > 1:
        running = [run for run in running if run.job_id == job_id] or running
    if len(running) > 1:
        raise NoSingleJob(running, now, running=True)
    if running or (job_id and runs):
        run = (running or runs)[0]
        others = [other for other in runs if other is not run and (job_id or other.job_id == run.job_id)]
        if named and running and not _has_credentials(selector):
            named = None  # the job may have a token of its own, which its record holds
        return FoundJob(run.job_id, now, run, others, named)
    if named:
        return FoundJob(job_id, now, named_store=named)
    if job_id and (unreadable := _unreadable_record(job_id)):
        raise NoSuchJob(
            f"the record of job {job_id} is damaged, or from a later release: {unreadable}. "
            "A running job writes it again within seconds"
        )
    if job_id:
        raise NoSuchJob(
            f"there is no record of job {job_id} {where}. `dlaunch list` lists your jobs; "
            "for one that was started with another home folder, add --store URL"
        )
    raise NoSingleJob(runs[:_RECENT], now, running=False)


def find_or_latest(selector: JobSelector) -> FoundJob:
    """With no id given and no job running, the latest."""
    try:
        return find(selector)
    except NoSingleJob as error:
        if error.running or not error.runs:
            raise
        return FoundJob(error.runs[0].job_id, error.now, error.runs[0])


def answers_to(name: str, job_id: str) -> bool:
    """Each launch within a Slurm job has that job's id, with or without a suffix."""
    return name == job_id or (job_id.isdecimal() and name.startswith(f"{job_id}."))


def own_runs(job_id: str) -> tuple[list[Run], float, str]:
    """Newest first; with the records' time, and where we looked."""
    try:
        root = archive.location()
        where = f"in {root}"
        if not os.path.lexists(root):
            return [], 0.0, where
        archive.check_owner(root)
    except OSError as error:
        return [], 0.0, f"({error.filename}: {error.strerror})"
    names = [name for name in archive.job_ids(root) if not job_id or answers_to(name, job_id)]
    runs = [run for name in names for run in archive.read_runs(os.path.join(root, name))]
    now = archive.clock(root)
    for run in runs:
        retention.clear_secrets(run, now)
    return sorted(runs, key=lambda run: run.began, reverse=True), now, where


def _unreadable_record(job_id: str) -> str:
    """Of a job of which no run was found."""
    with contextlib.suppress(OSError):
        archive.check_owner(root := archive.location())
        for name in (
            archive.names(folder := os.path.join(root, job_id)) if job_id in archive.job_ids(root) else ()
        ):
            if name.endswith(archive.RECORD):
                return os.path.join(folder, name)
    return ""


def _running(runs: Sequence[Run], now: float) -> list[Run]:
    runs = [run for run in runs if not _never_started(run)]
    # Two runs cannot hold one id at one store, so the earlier is over however fresh its record.
    latest = {(run.job_id, run.last.entry.store_identity or run.last.stem): run for run in reversed(runs)}
    possible = [run for run in reversed(latest.values()) if any(node.seems_alive(now) for node in run.nodes)]
    return [run for run in possible if run.seems_alive(now)] or possible


def _never_started(run: Run) -> bool:
    """As when the store turned its node away. It says nothing of an earlier run under that id."""
    return all(node.entry.exit_code is not None and node.entry.view.attempt < 0 for node in run.nodes)


def _is_at(run: Run, url: str) -> bool:
    address, entries = str(StoreAddress.parse(url)), (node.entry for node in run.nodes)
    return any(
        entry.store == address and (not entry.store_is_local or entry.process.shares_our_loopback())
        for entry in entries
    )


def _has_credentials(selector: JobSelector) -> bool:
    has_password = "@" in selector.store or "password=" in selector.store
    given = (selector.token_file, selector.no_auth, os.environ.get("DLAUNCH_TOKEN"), has_password)
    return any(given)


def _named_store(selector: JobSelector) -> Secret | None:
    if not (url := selector.store):
        return None
    if selector.no_auth and selector.token_file:
        raise RequestError("--no-auth and --token-file contradict each other; give only one")
    try:
        if selector.no_auth or StoreAddress.parse(url).scheme != "tcp":
            return Secret(url, "")
        return Secret(url, find_token(selector.token_file, create=False) or "")
    except StoreError as error:
        raise RequestError(str(error)) from None
