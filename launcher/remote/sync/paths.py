"""Makes the paths in a request mean on a host what they meant in the working folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from dlaunch.launcher.config.request import LaunchRequest
from dlaunch.launcher.remote.sync.manifest import Manifest
from dlaunch.launcher.remote.working_folder import UP, WorkingFolder


class Relocation:
    """From the working folder to a job's folder, which holds `manifest`."""

    def __init__(self, source: WorkingFolder, folder: str, manifest: Manifest) -> None:
        self._source, self._folder, self._manifest = source, folder, manifest
        self.redirected: list[str] = []  # arguments and variables that now name the snapshot's copy

    def of_request(self, request: LaunchRequest, import_roots: Sequence[str]) -> LaunchRequest:
        def of_variable(pair: str) -> str:
            name, _, value = pair.partition("=")
            is_path = name == "PYTHONPATH"
            return f"{name}={self.of_search_path(value, import_roots)}" if is_path else self._of_word(pair)

        programs = [
            replace(
                each,
                command=self._of_command(each.command),
                env=tuple(map(of_variable, each.env)),
                folder=each.folder and self._of_code(each.folder),
            )
            for each in request.programs
        ]
        roles = [
            replace(
                each,
                command=self._of_command(each.command),
                python=each.python and self._of_interpreter(each.python),
                env=tuple(map(of_variable, each.env)),
            )
            for each in request.roles
        ]
        return replace(
            request,
            roles=tuple(roles),
            command=self._of_command(request.command),
            python=request.python and self._of_interpreter(request.python),
            env=tuple(map(of_variable, request.env)),
            programs=tuple(programs),
        )

    def of_search_path(self, path: str, import_roots: Sequence[str]) -> str:
        """`import_roots` are relative. Python finds them by itself, but in the working folder."""
        roots = [os.path.normpath(os.path.join(self._folder, root)) for root in import_roots]
        return os.pathsep.join([*map(self._of_code, path.split(os.pathsep) if path else ()), *roots])

    def _of_command(self, command: tuple[str, ...]) -> tuple[str, ...]:
        if not command:
            return command
        first = self._of_interpreter(command[0]) if is_interpreter(command[0]) else self._of_code(command[0])
        return (first, *map(self._of_word, command[1:]))

    def _of_interpreter(self, path: str) -> str:
        """An environment works only where it was made."""
        is_relative = os.sep in path and not path.startswith("~")
        return os.path.normpath(os.path.join(self._source.path, path)) if is_relative else path

    def _of_code(self, path: str) -> str:
        within = self._source.relative(path)
        if within and self._manifest.holds(within) and (os.path.isabs(path) or path.startswith(UP)):
            return os.path.normpath(os.path.join(self._folder, within))
        return self._source.absolute(path)

    def _of_word(self, word: str) -> str:
        """PATH or NAME=PATH. A folder that the host has may be meant for outputs, so it stays."""
        name, equals, path = ("", "", word) if word.startswith((os.sep, UP)) else word.partition("=")
        whole = self._source.absolute(path)
        if not os.path.isabs(whole):
            return word
        if os.path.isdir(whole) or (moved := self._of_code(path)) == whole:
            return f"{name}{equals}{whole}"
        self.redirected.append(path)
        return f"{name}{equals}{moved}{os.sep if path.endswith(os.sep) else ''}"


def is_interpreter(word: str) -> bool:
    return os.path.basename(word).rstrip("0123456789.") == "python"
