"""A node's side: gets the snapshot that its attempt is to run, and enters and leaves the job's folder."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

from dlaunch.launcher import events, formatting
from dlaunch.launcher.config import configure
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.remote import sync_protocol
from dlaunch.launcher.remote.sync import job_folder
from dlaunch.launcher.remote.sync.job_folder import JobFolder, Project
from dlaunch.launcher.remote.sync.manifest import Manifest
from dlaunch.launcher.remote.sync.paths import Relocation
from dlaunch.launcher.remote.sync_protocol import SnapshotTaken, SyncMessage, SyncPlan
from dlaunch.launcher.rendezvous import wire
from dlaunch.launcher.rendezvous.messages import Assignment
from dlaunch.store import Store
from dlaunch.store.retry import persist

_KEY = "snapshot"


class SnapshotReceiver:
    """The agent's `CodeSource`. `feed` and `hear` are for the thread that reads the launcher's commands."""

    _folder: JobFolder  # once entered

    def __init__(self, plan: SyncPlan, send: Callable[[SyncMessage | events.Notice], None]) -> None:
        self._plan, self._send = plan, send
        self._installing = threading.Lock()
        self._streams: queue.SimpleQueue[IO[bytes]] = queue.SimpleQueue()  # that were asked for
        self._stream: IO[bytes] | None = None  # that is arriving
        self._taken: queue.SimpleQueue[SnapshotTaken] = queue.SimpleQueue()
        self._has_entered, self._has_left = False, threading.Event()

    def enter(self, request: LaunchRequest) -> tuple[str, LaunchRequest]:
        """Returns the folder to run in, and the request as it reads there. It also moves PYTHONPATH."""
        plan = self._plan
        root = job_folder.location({**os.environ, **configure.parse_env(request.env)})
        folder = self._folder = JobFolder(Project(root, plan.project), plan.job)
        with self._explaining():
            folder.enter(plan.node)
            self._has_entered = True
            for project in folder.project.all_on_host():
                project.clear_abandoned()
            folder.install(plan.snapshot, -1, self._fetch)
            manifest = folder.manifest(plan.snapshot, self._fetch)
        relocation = Relocation(plan.source, folder.path, manifest)
        request = relocation.of_request(request, plan.import_roots)
        if search_path := relocation.of_search_path(os.environ.get("PYTHONPATH", ""), plan.import_roots):
            os.environ["PYTHONPATH"] = search_path
        for path in relocation.redirected:
            self._send(events.Notice(f"the job gets the snapshot's copy of {path}"))
        log_dir, state_dir = (self._lasting(path, manifest) for path in (request.log_dir, request.state_dir))
        own = {"--log-dir is": log_dir, "--state-dir is": state_dir}
        self._send(sync_protocol.SnapshotInstalled(folder.path, {what: at for what, at in own.items() if at}))
        return folder.path, replace(request, log_dir=log_dir, state_dir=state_dir, snapshot_folder=plan.job)

    def leave(self) -> None:
        """The ranks have ended. What cannot be removed now is left to the next job."""
        self._has_left.set()
        with contextlib.suppress(OSError):
            if self._has_entered and self._folder.leave(self._plan.node):
                self._send(sync_protocol.OutputsLeft(self._folder.path))

    def abandon(self) -> None:
        """The launcher has gone. The next job on any host that sees the folder may clear it."""
        if self._has_entered:
            self._folder.release(self._plan.node)

    def _lasting(self, path: str | None, manifest: Manifest) -> str | None:
        """A folder that the next launch is to find again: as without --sync, if the host has that folder."""
        source = self._plan.source
        if not path or not (within := source.relative(path)):
            return path and source.absolute(path)
        link = os.path.join(self._folder.path, within)
        if manifest.has_link_on(within):
            return os.path.realpath(link)
        spare = os.path.normpath(os.path.join(self._folder.project.path, within))
        is_usable = os.path.isdir(source.path) and os.access(source.path, os.W_OK)
        has_used_spare = within != os.curdir and os.path.isdir(spare)
        place = (
            os.path.normpath(os.path.join(source.path, within)) if is_usable and not has_used_spare else spare
        )
        with contextlib.suppress(OSError):  # the snapshot has that name, or another node has made the link
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(place, link)
        return place

    # The agent's interface

    def update(self, store: Store, assignment: Assignment) -> None:
        """The first node to ask settles the attempt's snapshot, whatever `renew` does meanwhile."""

        def settle() -> bytes | None:
            latest = wire.read(store, f"{assignment.run}/{_KEY}") or self._plan.snapshot.encode()
            return store.compare_set(f"{assignment.key_prefix}/{_KEY}", None, latest)

        snapshot = (persist(settle, self._has_left) or b"").decode()
        with self._installing, self._explaining():
            kept = self._folder.install(snapshot, assignment.attempt, self._fetch)
        if kept:
            text = f"warning: not updating what the job itself has written: {formatting.some(kept)}"
            self._send(events.Notice(text))

    def renew(self, store: Store, assignment: Assignment, sources: list[str]) -> str:
        here = os.path.realpath(self._folder.path) + os.sep
        paths = (os.path.realpath(source) for source in sources)
        self._send(
            sync_protocol.SnapshotWanted([path.removeprefix(here) for path in paths if path.startswith(here)])
        )
        if (taken := self._taken.get()).snapshot:
            persist(lambda: store.set(f"{assignment.run}/{_KEY}", taken.snapshot.encode()), self._has_left)
        return taken.refusal

    # From the launcher

    def feed(self, data: bytes) -> None:
        """The next piece of a tar stream, or nothing at its end."""
        stream = self._stream = self._stream or self._streams.get()
        with contextlib.suppress(BrokenPipeError):  # its reader has failed, and says why
            if data:
                stream.write(data)
            else:
                self._stream = None
                stream.close()

    def hear(self, taken: SnapshotTaken) -> None:
        self._taken.put(taken)

    def _fetch(self, digests: list[str]) -> IO[bytes]:
        reader, writer = os.pipe()
        self._streams.put(open(writer, "wb"))  # noqa: SIM115
        self._send(sync_protocol.FilesWanted(digests))
        return open(reader, "rb")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = error.strerror and "; make room there, or name another place: --env XDG_DATA_HOME=FOLDER"
            root = self._folder.project.root
            raise OSError(f"--sync cannot write to {root}: {error.strerror or error}{fix or ''}") from None
