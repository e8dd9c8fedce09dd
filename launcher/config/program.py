"""What the ranks run: a script, a module or a program."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from typing import Literal

from dlaunch.launcher.config import SUBCOMMANDS
from dlaunch.launcher.errors import RequestError
from dlaunch.launcher.frozen import dataclass


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "program"]
    target: str
    arguments: list[str]
    python: str = sys.executable
    python_path: str = ""  # PYTHONPATH, if the ranks have their own
    cwd: str = ""  # where it starts, if not where dlaunch is: an absolute path
    python_options: tuple[str, ...] = ()  # the interpreter's own; only for one that is not forked

    @property
    def is_python(self) -> bool:
        return self.kind != "program"

    @property
    def name(self) -> str:
        return os.path.basename(self.target)

    @property
    def words(self) -> list[str]:
        """The command, after the interpreter if there is one."""
        return [*(["-m"] if self.kind == "module" else []), self.target, *self.arguments]

    @property
    def folder(self) -> str:
        """What Python puts first on `sys.path`."""
        if self.kind == "script":
            return os.path.dirname(os.path.realpath(os.path.join(self.cwd, self.target)))
        return self.cwd or os.getcwd()

    @property
    def search_path(self) -> list[str]:
        """Where the ranks look for modules, as far as this process can tell."""
        added = self.python_path.split(os.pathsep) if self.python_path else []
        return [self.folder, *(os.path.abspath(os.path.join(self.cwd, each)) for each in added), *sys.path]

    def sources(self) -> list[str]:
        """The files that run, in order, as far as can be told without importing."""
        if self.kind != "module":
            return [os.path.join(self.cwd, self.target)] if self.kind == "script" else []
        files, path = [], self.search_path
        for name in [*self.target.split("."), "__main__"]:
            if (spec := PathFinder.find_spec(name, path)) is None:
                break
            files += [spec.origin] if spec.origin else []
            if spec.submodule_search_locations is None:
                break
            path = list(spec.submodule_search_locations)
        return files

    def syntax_error(self) -> str:
        """In its own files, as far as this interpreter can tell."""
        for path in self.sources() if self.python == sys.executable else ():
            try:
                with open(path, "rb") as file:
                    compile(b"" if path.endswith(".so") else file.read(), path, "exec", dont_inherit=True)
            except (OSError, SyntaxError, ValueError) as error:
                return f"{path} would fail with {type(error).__name__}: {error}"
        return ""


def resolve(
    command: Sequence[str],
    *,
    module: bool,
    no_python: bool,
    python: str | None,
    python_path: str = "",
    cwd: str = "",
) -> Program:
    if not command:
        raise RequestError("name a script to run, as in: dlaunch --nproc 8 train.py")
    if module and no_python:
        raise RequestError("-m runs a Python module and --no-python a program; give only one of them")
    first, *arguments = command
    file = os.path.join(cwd, first)
    interpreter = find_program(python, "--python") if python else sys.executable
    if module:
        return _module(first, arguments, interpreter, python_path, cwd)
    if not no_python and is_script(file):
        return _script(first, arguments, interpreter, cwd)
    if not no_python and os.path.exists(file) and _is_python_bundle(file):
        return Program("program", interpreter, list(command), cwd=cwd)
    if python:
        raise RequestError(
            f"--python chooses the interpreter of a script or module, but {first} is a program; "
            "give that environment's own program by its path, or its module with -m"
        )
    path = find_program(first, "the program", cwd)
    # `python train.py` is a script like any other, and so gets the same diagnosis.
    if not no_python and re.fullmatch(r"python[\d.]*", os.path.basename(first)):
        rest = arguments[1:] if arguments[:1] == ["-u"] else arguments
        if rest[:1] == ["-m"] and rest[1:]:
            return _module(rest[1], rest[2:], path, python_path, cwd)
        if rest and rest[0].endswith(".py"):
            return _script(rest[0], rest[1:], path, cwd)
    return Program("program", path, arguments, cwd=cwd)


def checked_folder(path: str, start: str = "") -> str:
    """For `Program.cwd`. A relative `path` is below `start`."""
    folder = os.path.abspath(os.path.join(start, path))
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        reason = "it is closed to this user" if os.path.isdir(folder) else "there is no such folder"
        raise RequestError(f"cannot enter the folder {path}: {reason}")
    return folder


def _is_python_bundle(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "__main__.py")) or path.endswith((".pyz", ".zip", ".pyc"))


def is_script(word: str) -> bool:
    if word.endswith(".py"):
        return True
    if not os.path.isfile(word) or _is_python_bundle(word):
        return False
    try:
        with open(word, "rb") as file:
            first_line = file.readline(256)
    except OSError:
        return False
    if first_line.startswith(b"#!"):
        return b"python" in first_line
    return not os.access(word, os.X_OK) and not word.endswith(".sh")


def _script(path: str, arguments: list[str], python: str, cwd: str) -> Program:
    file = os.path.join(cwd, path)
    try:
        os.close(os.open(file, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        meant = _meant_script(file) if isinstance(error, FileNotFoundError) else ""
        raise RequestError(
            f"cannot open the script {path}: {error.strerror} (in {cwd or os.getcwd()}){meant}"
        ) from None
    if not os.path.isfile(file):
        raise RequestError(f"the script {path} is not a regular file")
    return Program("script", path, arguments, python, cwd=cwd)


def _module(name: str, arguments: list[str], python: str, python_path: str, cwd: str) -> Program:
    program = Program("module", name, arguments, python, python_path, cwd)
    top = name.partition(".")[0]
    if not all(name.split(".")) or os.sep in name or name.endswith(".py"):
        raise RequestError(
            f"-m takes a module's name, such as package.train, not {name!r}; run a file without -m"
        )
    ours = python == sys.executable
    if ours and not PathFinder.find_spec(top, program.search_path) and not importlib.util.find_spec(top):
        raise RequestError(f"no module named {top} in {program.folder} or in the environment of {python}")
    return program


def find_program(name: str, what: str, cwd: str = "") -> str:
    file, nearby = (
        os.path.join(cwd, name),
        os.pathsep.join([cwd or os.curdir, os.path.dirname(sys.executable)]),
    )
    found = shutil.which(file) if os.sep in name else shutil.which(name) or shutil.which(name, path=nearby)
    if found:
        return os.path.abspath(found)
    if os.path.isfile(file):
        raise RequestError(f"{what} {name} is not executable; run: chmod +x {name}")
    meant = "" if what != "the program" else _meant_subcommand(name) or _meant_script(file)
    raise RequestError(f"cannot find {what} {name}, on PATH or in {cwd or os.getcwd()}{meant}")


def _meant_subcommand(word: str) -> str:
    if word in SUBCOMMANDS:
        return f"; a subcommand goes before the options: dlaunch {word} ..."
    known = {name: name for name in SUBCOMMANDS}
    known |= {"health": "health-check", "help": "--help", "version": "--version"}
    meant = _closest(word, known)
    return meant and f"; did you mean `dlaunch {known[meant]}`?"


def _meant_script(path: str) -> str:
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        stems = [entry[:-3] for entry in os.listdir(folder or os.curdir) if entry.endswith(".py")]
        if (meant := _closest(name.removesuffix(".py"), stems)) and f"{meant}.py" != name:
            return f"; did you mean {os.path.join(folder, meant)}.py?"
    return ""


def _closest(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, known, 1, cutoff=0.65)), "")
