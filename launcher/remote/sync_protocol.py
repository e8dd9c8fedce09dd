"""What `--sync` adds to the ssh protocol."""

from __future__ import annotations

from dlaunch.launcher.frozen import dataclass
from dlaunch.launcher.remote.working_folder import WorkingFolder


@dataclass(frozen=True)
class SyncPlan:
    """Part of a node's request."""

    source: WorkingFolder
    project: str  # the names of folders on the host
    job: str
    node: str  # the same for a node that replaces a lost one
    snapshot: str  # the job's first
    import_roots: list[str]  # of packages that are installed as editable


@dataclass(frozen=True)
class FilesWanted:
    """The answer is a tar stream, in `Command.data`."""

    digests: list[str]


@dataclass(frozen=True)
class SnapshotInstalled:
    folder: str
    own_folders: dict[str, str]  # where options such as --log-dir now lead


@dataclass(frozen=True)
class SnapshotWanted:
    """For `dlaunch restart`."""

    sources: list[str]  # relative paths that must be in it, and compile


@dataclass(frozen=True)
class SnapshotTaken:
    """The answer to that."""

    snapshot: str = ""
    refusal: str = ""


@dataclass(frozen=True)
class OutputsLeft:
    folder: str


SyncMessage = FilesWanted | SnapshotInstalled | SnapshotWanted | OutputsLeft
