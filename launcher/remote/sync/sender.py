"""The launcher's side: takes snapshots, sends each host what it lacks, and says where the job's files are."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable

from dlaunch.launcher import formatting
from dlaunch.launcher.config.program import Program
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.remote import sync_protocol
from dlaunch.launcher.remote.connection import RemoteNode
from dlaunch.launcher.remote.protocol import Command
from dlaunch.launcher.remote.sync import listing
from dlaunch.launcher.remote.sync.archive import Archive
from dlaunch.launcher.remote.sync.manifest import Manifest
from dlaunch.launcher.remote.sync.source import Source, folder_name
from dlaunch.launcher.remote.sync_protocol import SnapshotTaken, SyncMessage, SyncPlan
from dlaunch.launcher.rendezvous.roster import natural
from dlaunch.launcher.tasks import Tasks, in_thread

# The hosts on which each thing is at each path.
_Places = dict[tuple[str, str], dict[str, None]]


class SnapshotSender:
    def __init__(
        self, request: LaunchRequest, launch_id: str, tasks: Tasks, say: Callable[[str], None]
    ) -> None:
        self._request, self._tasks, self._say = request, tasks, say
        self._job = f"{folder_name(request.job_id or '')}-{launch_id[:6]}"
        self._source, self._archive = Source(request), Archive()
        self._renewing = asyncio.Lock()
        self._snapshot, self._latest, self._size = "", Manifest(), ""
        self._import_roots: list[str] = []
        self._installed: _Places = defaultdict(dict)
        self._outputs: _Places = defaultdict(dict)

    async def begin(self) -> None:
        """Takes the first snapshot. Raises RequestError or OSError."""

        def take() -> list[str]:
            found = self._source.list_files()
            warnings = self._source.check_scripts(found)
            self._size, self._import_roots = listing.describe(found), self._source.import_roots(found)
            self._snapshot, self._latest = self._archive.add_snapshot(self._source.folder, found)
            return warnings

        for warning in await in_thread(take):
            self._say(warning)

    def plan_for(self, node: RemoteNode) -> SyncPlan:
        source = self._source
        return SyncPlan(source.folder, source.project, self._job, node.id, self._snapshot, self._import_roots)

    def hear(self, node: RemoteNode, message: SyncMessage) -> None:
        match message:
            case sync_protocol.FilesWanted(digests):
                self._tasks.start(node.send_data(self._archive.tar_of(digests)))
            case sync_protocol.SnapshotWanted(sources):
                self._tasks.start(self._renew(node, sources))
            case sync_protocol.SnapshotInstalled(folder, own_folders):
                for what, path in {"relative outputs land in": folder, **own_folders}.items():
                    self._installed[what, path][node.host.name] = None
            case sync_protocol.OutputsLeft(folder):
                self._outputs["the job's outputs are in", folder][node.host.name] = None

    def announce_start(self) -> None:
        lines = [f"running a snapshot of {self._size} from {self._source.folder.path}"]
        self._say("\n".join([*lines, *_describe(self._installed)]))

    def close(self) -> None:
        """The nodes have ended."""
        self._archive.close()
        if self._outputs:
            advice = "a new launch starts in a new folder; to resume from these, give their absolute path"
            self._say("\n".join([*_describe(self._outputs), advice]))

    async def _renew(self, node: RemoteNode, sources: list[str]) -> None:
        async with self._renewing:
            try:
                snapshot, manifest = await in_thread(lambda: self._take_another(sources))
            except (RequestError, OSError) as error:
                node.send(Command(taken=SnapshotTaken(refusal=str(error))))
                return
            before, after, self._latest = self._latest.entries, manifest.entries, manifest
        changed = [
            path
            for path in {**after, **before}
            if before.get(path) != after.get(path) and (after.get(path) or before[path]).kind != "folder"
        ]
        self._say(f"took a new snapshot; changed: {formatting.some(changed, limit=4) or 'nothing'}")
        node.send(Command(taken=SnapshotTaken(snapshot)))

    def _take_another(self, sources: list[str]) -> tuple[str, Manifest]:
        found = self._source.list_files()
        self._source.check_scripts(found)
        for path in sources:
            if not os.path.isfile(path):
                raise RequestError(f"{path} is no longer in {self._source.folder.path}")
            if problem := Program("script", path, [], self._request.python or Program.python).syntax_error():
                raise RequestError(problem)
        return self._archive.add_snapshot(self._source.folder, found)


def _describe(places: _Places) -> list[str]:
    return [
        f"{what} {path} on {formatting.some(sorted(hosts, key=natural), limit=4)}"
        for (what, path), hosts in places.items()
    ]
