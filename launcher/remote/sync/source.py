"""The working folder on the launcher's machine: what of it is sent, and whether that holds the job's code."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
from importlib.machinery import PathFinder

from dlaunch.launcher import formatting
from dlaunch.launcher.child import files, origins
from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.remote.sync import listing
from dlaunch.launcher.remote.sync.listing import Listing
from dlaunch.launcher.remote.sync.manifest import parents
from dlaunch.launcher.remote.sync.paths import is_interpreter
from dlaunch.launcher.remote.working_folder import WorkingFolder

# What dlaunch itself writes there. The rest of such a folder may well be code.
_OWN_OUTPUTS = {"log_dir": r"[^/]+/attempt-\d+", "state_dir": r"step-\d{8,}-[^/]+|\.lock-[^/]*"}
_DEEPEST_ROOT = 3  # as in packages/NAME/src


class Source:
    def __init__(self, request: LaunchRequest) -> None:
        self._request = request
        self.folder = WorkingFolder.current()
        digest = hashlib.sha256(os.fsencode(self.folder.real_path)).hexdigest()[:8]
        self.project = f"{folder_name(os.path.basename(self.folder.real_path))}-{digest}"

    def list_files(self) -> Listing:
        own = [
            ("" if within == os.curdir else within + os.sep, pattern)
            for name, pattern in _OWN_OUTPUTS.items()
            if (path := getattr(self._request, name)) and (within := self.folder.relative(path))
        ]
        outputs = re.compile("|".join(f"{re.escape(prefix)}({pattern})" for prefix, pattern in own))
        found = listing.list_files(self.folder.path, outputs.fullmatch)
        for prefix in (prefix for prefix, _ in own if prefix):  # with no file in it, the hosts make it a link
            paths = [path for path in found if (path + os.sep).startswith(prefix)]
            if all(stat.S_ISDIR(found[path].st_mode) for path in paths):
                for path in paths:
                    del found[path]
        return found

    def check_scripts(self, found: Listing) -> list[str]:
        """Returns warnings. Raises RequestError for a script that is here, but would not be sent."""
        warnings = []
        commands = [each.command for each in self._request.programs or [self._request] if not each.module]
        commands += [role.command for role in self._request.roles]
        for script in filter(os.path.isfile, map(_script, commands)):
            if (within := self.folder.relative(script)) is None:
                if script.endswith(".py"):
                    warnings.append(
                        f"warning: --sync does not send {script}, which is outside {self.folder.path}; "
                        "each host runs its own"
                    )
            elif within not in found and not any(map(os.path.islink, parents(within))):
                raise RequestError(
                    f"--sync would not send {script}, since git ignores it; run: git add --force {script}"
                )
        words = [word for command in commands for word in command[1:]]
        paths = dict.fromkeys(word.partition("=")[2] or word for word in words)
        if ignored := [path for path in paths if self._is_ignored(path, found)]:
            warnings.append(
                f"warning: --sync does not send {formatting.some(ignored)}, so the job starts without what "
                "is there now. For data or a checkpoint, give an absolute path that every host has"
            )
        return warnings

    def _is_ignored(self, path: str, found: Listing) -> bool:
        """A relative path to something here, which leads to nothing in the snapshot."""
        if not os.path.exists(path) or os.path.isabs(path) or not (within := self.folder.relative(path)):
            return False
        is_ours = within in (
            self.folder.relative(getattr(self._request, name) or "") for name in _OWN_OUTPUTS
        )
        return not (
            is_ours or within == os.curdir or within in found or any(map(os.path.islink, parents(within)))
        )

    def import_roots(self, found: Listing) -> list[str]:
        """Its folders that hold a package or module which `pip install -e` has made importable from there."""
        roots = []
        for path in (path for path in found if path.endswith(".py")):
            root, name = os.path.split(path.removesuffix(".py").removesuffix("/__init__"))
            is_top = name.isidentifier() and os.path.join(root, "__init__.py") not in found
            if is_top and root not in roots and root.count(os.sep) < _DEEPEST_ROOT and name != "dlaunch":
                roots += [root] if self._is_imported_from(name, path) else []
        return [root or os.curdir for root in roots]

    def _is_imported_from(self, name: str, path: str) -> bool:
        # `python -m dlaunch` has put the folder itself on the path, ahead of what is installed.
        installed = [entry for entry in sys.path if os.path.isabs(entry)]
        if getattr(sys.modules["__main__"], "__spec__", None) and self.folder.real_path in installed:
            installed.remove(self.folder.real_path)
        spec = PathFinder.find_spec(name, installed) or origins.find(name, without=PathFinder)
        origin = spec and spec.has_location and spec.origin
        return bool(origin and self.folder.relative(origin) == path and files.is_own(origin))


def folder_name(text: str) -> str:
    """Without a colon, for one, which would split an entry of PYTHONPATH."""
    return re.sub(r"[^\w.-]", "_", text, flags=re.ASCII).lstrip(".")[:64]


def _script(command: tuple[str, ...]) -> str:
    if command and is_interpreter(command[0]):
        return next((word for word in command if word.endswith(".py")), "")
    return command[0] if command else ""
