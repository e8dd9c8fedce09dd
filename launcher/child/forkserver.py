"""Imports the script's heavy modules once, then forks a rank for each request, in every attempt."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import signal
import sys
import warnings

from . import channel, files, main_module, origins, runner, title
from .parent import Parent
from .preload import import_watch, imports  # noqa: F401 (for the runner)
from .preload.imports import Unsafe
from .preload.learner import Learner
from .system import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message

    # The words before the setup, and the environment, with which this server was started.
    Command = tuple[list[str], dict[str, str]]

_MOST_DESCRIPTORS = 4096
_OURS = ("__main__", "__mp_main__", __name__.partition(".")[0])


def _forget_no_site() -> None:
    """`site` has run, though not by itself. multiprocessing would pass the -S on to its workers."""
    index = type(sys.flags).__match_args__.index("no_site")  # type: ignore[attr-defined, unused-ignore]
    flags, zero = ctypes.py_object(sys.flags), ctypes.py_object(0)
    ctypes.pythonapi.PyStructSequence_SetItem(flags, ctypes.c_ssize_t(index), zero)


def _thaw_main() -> None:
    """`gc.freeze` took it too. The script's globals would never be finalised, nor their files flushed."""
    main = sys.modules["__main__"]
    for each in map(ctypes.py_object, (main, vars(main))):
        ctypes.pythonapi.PyObject_GC_UnTrack(each)
        ctypes.pythonapi.PyObject_GC_Track(each)


def _confirm(setup: Message, program: list[str], judge: origins.Origins) -> Message:
    """The agent chose by names. Keeps the modules that come before the first name that means another."""
    if (scanned := setup["scanned"]) and not _runs_first(program[1], scanned):
        return {**setup, "modules": [], "dropped": f"the ranks' {program[1]} is not {scanned}"}
    shadowed, watched = origins.shadowed(), set(map(imports.package_of, setup["modules"]))
    for name, count in setup["assumed"].items():
        if name in sys.stdlib_module_names:
            found = getattr(origins.find(name), "origin", "") if name in shadowed else ""
        else:
            found = judge.impostor(name, is_watched=name in watched)
        if found:
            dropped = f"{name} is {found}, and not known to be safe"
            return {**setup, "modules": setup["modules"][:count], "dropped": dropped}
    return setup


def _runs_first(module: str, path: str) -> bool:
    if not (spec := origins.find(module.partition(".")[0])):
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return f"{os.path.realpath(path)}/".startswith(tuple(f"{os.path.realpath(place)}/" for place in places))


def _start_over(setup: Message, program: list[str], command: Command, unsafe: Unsafe) -> None:
    """Become a new server, with only the packages to fall back on. Returns if there are none to try."""
    sound = [name for name in setup["fallback"] if name in sys.modules]
    if not sound or unsafe.package in setup["fallback"]:
        return
    asked = [name for name in setup["modules"] if imports.package_of(name) in setup["fallback"]]
    dropped = f"{unsafe} (by {unsafe.package})"
    setup = {**setup, "modules": [*asked, *sound], "fallback": [], "assumed": {}, "dropped": dropped}
    sys.stdout.flush()
    # What C code has opened, a device above all, would otherwise outlive the exec.
    os.closerange(3, channel.CONTROL_FD)
    os.closerange(channel.CONTROL_FD + 1, _MOST_DESCRIPTORS)
    words, environment = command
    os.execve(words[0], [*words, json.dumps(setup), *program], environment)


def _serve(parent: Parent, learner: Learner) -> list[str]:
    """Returns in each forked rank, with its own program; the server itself never does."""
    while True:
        if not parent.wait()[0]:
            continue
        if (received := channel.receive(parent.socket)) is None:
            os._exit(0)
        request, fds = received
        if request["do"] == "learn":
            parent.tell({"event": "learned", **learner.learn(request)})
            continue
        reply = {"event": "spawned", "tag": request["tag"]}
        try:
            with warnings.catch_warnings():
                # BLAS keeps idle threads, and stops them around a fork by itself.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = parent.fork(request, fds)
        except OSError as error:
            parent.tell({**reply, "error": error.strerror})
            continue
        if pid == 0:
            return list(request["argv"][3:])  # what follows `python boot.py runner`
        parent.tell({**reply, "pid": pid})


def main(text: str, program: list[str], start_up_problem: str, command: Command) -> None:
    """`text` is the setup."""
    signal.pthread_sigmask(signal.SIG_BLOCK, channel.JOB_SIGNALS)
    if start_up_problem:
        ready = {"event": "ready", "modules": [], "problem": start_up_problem, "stamps": {}}
        Parent(channel.CONTROL_FD).tell({**ready, "exits": True, "for_good": True})
        os._exit(0)
    _forget_no_site()
    title.show([sys.executable, command[0][2], "forkserver"])  # `pgrep -f train.py` is after the ranks
    setup = json.loads(text)
    judge = origins.Origins(runner.prepare_path(program), setup["our_file"])
    setup = _confirm(setup, program, judge)
    gc.disable()  # nothing that an import makes is garbage, and collecting is a tenth of its time
    problem, stamps = "", files.stamp_installation()
    preloaded = imports.Imports(setup["rank_variables"], judge if setup["auto"] else None)
    try:
        preloaded.load(setup["modules"])
    except Unsafe as unsafe:
        _start_over(setup, program, command, unsafe)
        problem = str(unsafe)
    for library in setup["libraries"]:
        with contextlib.suppress(OSError):  # the ranks will say why
            ctypes.CDLL(library, os.RTLD_LAZY)
    # Collections in the ranks, the last one above all, would copy every page of these objects.
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    parent = Parent(channel.CONTROL_FD)
    parent.tell(
        {
            "event": "ready",
            "modules": [] if problem else setup["modules"],
            "problem": problem or setup.get("dropped", ""),
            "exits": bool(problem),
            "stamps": stamps
            | files.stamp_modules([name for name in sys.modules if not name.startswith(_OURS)]),
        }
    )
    if problem:
        os._exit(0)
    learner = Learner(preloaded, setup["known"])
    program = _serve(parent, learner)
    _thaw_main()
    main_module.set_arguments(program)
    preloaded.adapt_to_rank()
    if "torch" in sys.modules:
        # Its C++ destructors unregister every operator, copying each page that they touch.
        linux.skip_earlier_exit_handlers()
    runner.reopen_streams()
    runner.run(program, learner.learned)
