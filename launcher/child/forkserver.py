"""Imports the script's heavy modules once, then forks a rank for each request, in every attempt."""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import warnings

from . import channel, files, import_watch, imports, linux, runner  # noqa: F401 (for the runner)
from .imports import Unsafe
from .learner import Learner
from .parent import Parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message

_MOST_DESCRIPTORS = 4096


def _start_over(setup: Message, program: list[str], environment: dict[str, str], unsafe: Unsafe) -> None:
    """Become a new server, with only the packages to fall back on. Returns if there are none to try."""
    sound = [name for name in setup["fallback"] if name in sys.modules]
    if not sound or unsafe.package in setup["fallback"]:
        return
    asked = [name for name in setup["modules"] if imports.package_of(name) in setup["fallback"]]
    dropped = f"{unsafe} (by {unsafe.package})"
    setup = {**setup, "modules": [*asked, *sound], "fallback": [], "dropped": dropped}
    sys.stdout.flush()
    # What C code has opened, a device above all, would otherwise outlive the exec.
    os.closerange(3, channel.CONTROL_FD)
    os.closerange(channel.CONTROL_FD + 1, _MOST_DESCRIPTORS)
    boot = os.path.join(os.path.dirname(__file__), "boot.py")
    os.execve(sys.executable, [sys.executable, boot, "forkserver", json.dumps(setup), *program], environment)


def _serve(parent: Parent, learner: Learner) -> None:
    """Returns in each forked rank; the server itself never does."""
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
            return
        parent.tell({**reply, "pid": pid})


def main(arguments: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, channel.JOB_SIGNALS)
    setup, program = json.loads(arguments[0]), arguments[1:]
    folder = runner.prepare(program)
    gc.disable()  # nothing that an import makes is garbage, and collecting is a tenth of its time
    environment, problem, stamps = dict(os.environ), "", files.stamp_installation()
    preloaded = imports.Imports(setup["rank_variables"], folder if setup["auto"] else "")
    before = set(sys.modules)
    try:
        preloaded.load(setup["modules"])
    except Unsafe as unsafe:
        _start_over(setup, program, environment, unsafe)
        problem = str(unsafe)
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
            "stamps": stamps | files.stamp_modules([name for name in sys.modules if name not in before]),
        }
    )
    if problem:
        os._exit(0)
    learner = Learner(preloaded, setup["known"])
    _serve(parent, learner)
    preloaded.adapt_to_rank()
    if "torch" in sys.modules:
        # Its C++ destructors unregister every operator, copying each page that they touch.
        linux.skip_earlier_exit_handlers()
    runner.reopen_streams()
    runner.run(program, learner.learned)
