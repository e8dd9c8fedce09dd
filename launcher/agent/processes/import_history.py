"""What a script's ranks have imported, and its cache file, from which the next launch takes it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from dlaunch.collectives.environment import NODE_MARK
from dlaunch.launcher import codec
from dlaunch.launcher.child import files
from dlaunch.launcher.config.program import Program

_FORMAT = 1
_MOST_IMPORTS = 300
_MOST_FILES = 64
_LARGEST_FILE = 1 << 20
# Patterns for source code, compiled only if they are needed.
_NAME = r"""\s*["'](\w+)["']"""
_ASSIGNMENT = (
    rf"environ\[{_NAME}\s*\]\s*\+?=(?!=)|(?:environ\.setdefault|environ\.pop|putenv)\({_NAME}"
    rf"|del\s+[\w.]*environ\[{_NAME}"
)
_UPDATE = r"environ(?:\.update\(|\s*\|=)([^)]{0,2000})"
_SET_UP = (
    r"environ\[[^\n]*\]\s*\+?=(?!=)|environ\.(?:setdefault|pop|update)|environ\s*\|=|putenv|dotenv"
    r"|sys\.(?:path|meta_path)|sys\.modules\[[^\n]*\]\s*=(?!=)|chdir|set_default_"
)


@dataclass
class ImportHistory:
    key: str
    arguments: str  # their digest
    sources: list[str]  # the script's files, and the user's modules that ranks loaded before an import
    imports: dict[str, dict[str, str]] = field(default_factory=dict)  # in order, with the ranks' changes
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    excluded: list[str] = field(default_factory=list)  # the modules that were left out with those
    stamps: dict[str, str] = field(default_factory=dict)  # of those modules, and of the installation
    variables: dict[str, str] = field(default_factory=dict)  # the digest of each that the imports read
    snapshot_folder: str = ""  # under --sync, the part of the paths that is another in each launch

    @classmethod
    def begin(cls, program: Program, snapshot_folder: str) -> ImportHistory:
        sources = [os.path.abspath(path) for path in program.sources()]
        folder, *arguments = (
            each.replace(snapshot_folder, "") for each in (program.folder, *program.arguments)
        )
        identity = [_FORMAT, program.python, program.kind, folder, *map(_text, sources)]
        return cls(_digest(identity), _digest(arguments), sources, snapshot_folder=snapshot_folder)

    def add(self, name: str, changes: dict[str, str], stamps: dict[str, str], sources: list[str]) -> bool:
        """What any rank had changed counts. Returns whether this was news."""
        if name not in self.imports and len(self.imports) >= _MOST_IMPORTS:
            return False
        known = self.imports.get(name)
        merged = changes | {
            what: value if changes.get(what, value) == value else "various"
            for what, value in (known or {}).items()
        }
        is_news = merged != known or not stamps.keys() <= self.stamps.keys()
        self.imports[name] = merged
        self.stamps = stamps | self.stamps
        self.sources = list(dict.fromkeys([*self.sources, *sources]))
        self._leave_out_dependents()
        return is_news

    def leave_out(self, name: str, reason: str, modules: list[str]) -> None:
        """`modules` are those that came with it."""
        self.left_out[name] = reason
        self.excluded = sorted({*self.excluded, name, *modules})
        self._leave_out_dependents()

    def _leave_out_dependents(self) -> None:
        excluded, parents = set(self.excluded), tuple(f"{name}." for name in self.left_out)
        for name in self.imports.keys() - self.left_out.keys():
            if name in excluded or name.startswith(parents):
                self.left_out[name] = "it goes with an import that is left out"

    def wanted(self) -> dict[str, dict[str, str]]:
        return {name: changes for name, changes in self.imports.items() if name not in self.left_out}

    def note_reads(self, names: list[str], env: Mapping[str, str]) -> None:
        self.variables |= {name: _digest(env.get(name)) for name in names if name != NODE_MARK}

    def assigned_variables(self) -> list[str]:
        """Those that the sources may set, on whichever branch."""
        names: set[str] = set()
        for text in map(_text, self.sources):
            names.update("".join(groups) for groups in re.findall(_ASSIGNMENT, text))
            names.update(re.findall(r"\w+", " ".join(re.findall(_UPDATE, text))))
        return sorted(names)

    def recall(self, env: Mapping[str, str]) -> ImportHistory | None:
        """That of an earlier launch, if it still holds."""
        try:
            with open(os.open(self._path(), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                status = os.fstat(file.fileno())
                checksum, _, body = (file.read(_LARGEST_FILE) or b"").partition(b"\n")
            if status.st_uid != os.getuid() or status.st_mode & 0o022 or checksum != _checksum(body):
                return None
            earlier = codec.loads(ImportHistory, body)
            if earlier.snapshot_folder:
                moved = body.replace(earlier.snapshot_folder.encode(), self.snapshot_folder.encode())
                earlier = codec.loads(ImportHistory, moved)
        except (OSError, ValueError):
            return None
        if earlier.key != self.key or files.first_changed(earlier.stamps):
            return None
        if any(_digest(env.get(name)) != value for name, value in earlier.variables.items()):
            return None
        # Other arguments may lead such a script to set up its imports in another way.
        if earlier.arguments != self.arguments and any(re.search(_SET_UP, _text(s)) for s in earlier.sources):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path())  # the least recently used go first
        return earlier

    def write(self, body: bytes) -> None:
        """`body` is its encoding. Nodes that share a home may do this at the same time."""
        path = self._path()
        folder, draft = os.path.dirname(path), f"{path}.{os.urandom(4).hex()}"
        if not os.path.isabs(path) or len(body) > _LARGEST_FILE - 100:
            return
        with contextlib.suppress(OSError):
            for each in (os.path.dirname(folder), folder):
                os.makedirs(each, 0o700, exist_ok=True)
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(_checksum(body) + b"\n" + body)
                os.replace(draft, path)
            except OSError:
                os.unlink(draft)
            for entry in sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)[:-_MOST_FILES]:
                os.unlink(entry)

    def _path(self) -> str:
        cache = os.environ.get("XDG_CACHE_HOME", "")
        if not os.path.isabs(cache):  # the XDG specification says to ignore a relative path
            cache = os.path.expanduser("~/.cache")
        return os.path.join(cache, "dlaunch", "imports", self.key)


def _text(path: str) -> str:
    try:
        with open(path, errors="backslashreplace") as file:
            return "" if path.endswith(".so") else file.read()
    except OSError:
        return ""


def _digest(value: object) -> str:
    return _checksum(json.dumps(value).encode()).decode()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:32].encode()
