"""Imports the script's heavy modules once, then forks a rank for each request, in every attempt."""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
import threading
import warnings

from . import channel, linux, runner
from .parent import JOB_SIGNALS, Parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Message

# Importing these binds a process to its rank or to a device.
_BINDING_MODULES = ("mpi4py.MPI", "paddle")


class _Unsafe(Exception):
    """Forked ranks could differ from fresh ones."""


def _preload(setup: Message, script_folder: str) -> None:
    read = _import_watching_environment(setup["modules"], setup["optional"])
    if per_rank := sorted(read & set(setup["rank_variables"])):
        raise _Unsafe(f"{per_rank[0]}, which differs between ranks or attempts, is read on import")
    for name in _BINDING_MODULES:
        if name in sys.modules:
            raise _Unsafe(f"{name} gets imported, which must wait until the rank is known")
    if threading.active_count() > 1:
        raise _Unsafe("a thread is started on import, and would not survive a fork")
    if device := linux.open_device():
        raise _Unsafe(f"{device} is opened on import, and a device's context does not survive a fork")
    if setup["auto"] and script_folder:
        for name in sorted(runner.names_in(script_folder) & sys.modules.keys()):
            path = getattr(sys.modules[name], "__file__", None) or ""
            if script_folder in (os.path.dirname(path), os.path.dirname(os.path.dirname(path))):
                raise _Unsafe(f"{path} is the script's own")


def _import_watching_environment(modules: list[str], optional: list[str]) -> set[str]:
    """Returns the names of the variables that the imports looked up."""
    read: set[str] = set()
    kind = type(os.environ)
    original = kind.__getitem__

    def look_up(environ: os._Environ[str], name: str) -> str:
        # Copying the whole environment, to start a subprocess, is not reading a variable.
        if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):
            read.add(os.fsdecode(name))
        return original(environ, name)

    kind.__getitem__ = look_up  # type: ignore[method-assign]
    try:
        for name in modules:
            importlib.import_module(name)
        for name in optional:
            parent, _, attribute = name.rpartition(".")
            try:
                getattr(importlib.import_module(parent), attribute)
            except AttributeError:
                importlib.import_module(name)
    finally:
        kind.__getitem__ = original  # type: ignore[method-assign]
    return read


def _reseed() -> None:
    """A fresh process seeds these from the system; a fork would copy the parent's streams."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _serve(parent: Parent) -> None:
    """Returns in each forked rank; the server itself never does."""
    while True:
        if not parent.wait()[0]:
            continue
        if (received := channel.receive(parent.socket)) is None:
            os._exit(0)
        request, fds = received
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
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    setup, program = json.loads(arguments[0]), arguments[1:]
    folder = runner.prepare(program)
    gc.disable()  # nothing that an import makes is garbage, and collecting is a tenth of its time
    problem = ""
    try:
        _preload(setup, folder)
    except _Unsafe as reason:
        problem = str(reason)
    except BaseException as error:
        problem = f"importing failed: {type(error).__name__}: {error}"
    # Collections in the ranks, the last one above all, would copy every page of these objects.
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    parent = Parent(channel.CONTROL_FD)
    parent.tell({"event": "ready", "problem": problem})
    if problem:
        os._exit(0)
    _serve(parent)
    _reseed()
    if "torch" in sys.modules:
        # Its C++ destructors unregister every operator, copying each page that they touch.
        linux.skip_earlier_exit_handlers()
    runner.reopen_streams()
    runner.run(program)
