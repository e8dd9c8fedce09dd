"""The fork server's first step: it runs `site` itself, to see what .pth files and sitecustomize do.

They run once, before any rank exists. If they do what each rank must do for itself, none is forked.
Whatever this imports, the script gets in place of its own module of that name, so it imports little.
"""

from __future__ import annotations

import os
import sys

from . import files, main_module, origins
from .after_import import after_import
from .preload.captured_output import CapturedOutput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import NoReturn

_MONITORING_TOOLS = range(6)


class _Stop(BaseException):
    """Ends the start-up code before it acts on a value that no rank has. `site` catches only `Exception`."""


class _Site:
    def __init__(self, rank_variables: list[str]) -> None:
        self._rank_variables = rank_variables
        self._stopped_for = ""
        self._random_state: object = None

    def run(self) -> str:
        """Returns why no rank may be forked, if so."""
        import site

        after_import("random", self._note_random_state)
        finder = sys.meta_path[0]
        with CapturedOutput() as output:
            before = self._state()
            kind = type(os.environ)
            get_item, iterate, get_pid = originals = kind.__getitem__, kind.__iter__, os.getpid
            is_watching = True  # the code may keep what it is given

            def look_up(environ: os._Environ[str], name: str) -> str:
                if is_watching and os.fsdecode(name) in self._rank_variables:
                    self._stop(f"reads {os.fsdecode(name)}, which differs between ranks or attempts")
                return get_item(environ, name)

            def list_names(environ: os._Environ[str]) -> Iterator[str]:
                return self._stop("reads the whole environment") if is_watching else iterate(environ)

            def getpid() -> int:
                return self._stop("reads its process id") if is_watching else get_pid()

            kind.__getitem__, kind.__iter__, os.getpid = look_up, list_names, getpid  # type: ignore[method-assign]
            try:
                site.main()
            except BaseException as error:
                return self._stopped_for or f"the interpreter's start-up code raises {type(error).__name__}"
            finally:
                is_watching = False
                kind.__getitem__, kind.__iter__, os.getpid = originals  # type: ignore[method-assign]
                sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
            effects = [effect for effect, now in self._state().items() if now != before[effect]]
            effects += ["prints"] * output.has_any()
        return self._stopped_for or (f"the interpreter's start-up code {effects[0]}" if effects else "")

    def _stop(self, reason: str) -> NoReturn:
        self._stopped_for = self._stopped_for or f"{_running_file()} runs as Python starts, and {reason}"
        raise _Stop

    def _note_random_state(self) -> None:
        self._random_state = sys.modules["random"].getstate()

    def _state(self) -> dict[str, object]:
        """By what a change would mean."""
        with open("/proc/self/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        faults_of_children, threads = fields[8], fields[17]
        monitoring, random = getattr(sys, "monitoring", None), sys.modules.get("random")
        tools = [monitoring.get_tool(number) for number in _MONITORING_TOOLS] if monitoring else []
        paths = map(files.file_of, list(sys.modules.values()))
        native = [path for path in paths if path.endswith(".so") and not files.is_standard(path)]
        return {
            "sets a variable of the ranks'": [os.environ.get(name) for name in self._rank_variables],
            "runs a program, which may read the rank": (faults_of_children, _has_children()),
            "loads native code, which may read the rank": (native, "_ctypes" in sys.modules),
            "starts a thread, which would not survive a fork": threads,
            "sets a timer, which would not survive a fork": any(sys.modules["_signal"].getitimer(0)),
            "traces the process": (sys.gettrace(), sys.getprofile(), tools),
            "keeps a file open, which forked ranks would share": os.listdir("/proc/self/fd"),
            "uses `random`, which a fork seeds anew": bool(
                random and random.getstate() != self._random_state
            ),
        }


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # type: ignore[attr-defined, unused-ignore]
    except ChildProcessError:
        return False
    return True


def _running_file() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "addpackage":  # site's, for a line of a .pth file
            return str(frame.f_locals.get("fullname", "a .pth file"))
        if frame.f_globals.get("__name__") in ("sitecustomize", "usercustomize"):
            return path
        frame = frame.f_back
    return "site"


def main(arguments: list[str]) -> None:
    rank_variables, setup, *program = arguments
    again = [sys.executable, "-S", *sys.argv[:3]], os.environ.copy()
    main_module.install(program)
    problem = _Site(rank_variables.split()).run()
    origins.note_start()
    with origins.StandardFirst():
        from . import forkserver
    forkserver.main(setup, program, problem, again)
