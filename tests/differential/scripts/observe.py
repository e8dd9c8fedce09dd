"""Prints whatever a rank can observe of its process, and that a launcher should not change."""

import atexit
import ctypes
import gc
import locale
import logging
import multiprocessing
import os
import pickle
import random
import resource
import signal
import subprocess
import sys
import threading
import warnings

import numpy
import torch

RANK = os.environ["RANK"]


class Sample:
    def __init__(self, number):
        self.number = number


def show(what, *values):
    sys.stdout.write(f"result: {RANK} {what} {values}\n")  # in one piece, since torchrun's ranks share a pipe


def in_worker(queue):
    queue.put((Sample(1), __name__, tuple(sys.flags), sys.argv, sys.path, torch.get_num_threads()))


def show_interpreter():
    main = sys.modules["__main__"]
    show("flags", sys.flags, sys.warnoptions, sys._xoptions, sys.getrecursionlimit(), sys.getswitchinterval())
    show("places", sys.executable, sys.prefix, sys.argv, sys.path, os.getcwd())
    show("main", sorted(vars(main)), __file__, __spec__, __package__, sys.modules["__mp_main__"] is main)
    show("hooks", sys.gettrace(), sys.getprofile(), sys.excepthook, sys.path_hooks[0], os.getpid)
    show("builtins", sorted(vars(sys.modules["builtins"])), type(os.environ).__getitem__.__qualname__)
    show("gc", gc.isenabled(), gc.get_threshold())
    heavy = ("torch._dynamo", "sympy", "mpi4py", "dlaunch", "asyncio", "numpy.random")
    show("modules", [name for name in heavy if name in sys.modules])
    show("warnings", [str(each) for each in warnings.filters], warnings.showwarning.__module__)
    show("logging", logging.root.handlers, logging.root.level, sorted(logging.root.manager.loggerDict))
    show("locale", locale.setlocale(locale.LC_ALL), sys.getfilesystemencoding())
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        show("stream", stream.name, stream.mode, stream.encoding, stream.errors, stream.isatty())
        show("buffering", stream.name, stream.line_buffering, stream.write_through, type(stream.buffer))


def show_process():
    show("signals", [signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
    show("timers", signal.set_wakeup_fd(-1), signal.getitimer(signal.ITIMER_REAL))
    show("limits", [resource.getrlimit(number) for number in range(16)], os.umask(0o22), os.nice(0))
    show("scheduling", os.sched_getaffinity(0), os.sched_getscheduler(0), os.getsid(0) == os.getpid())
    show("descriptors", sorted(fd for fd in map(int, os.listdir("/proc/self/fd")) if fd < 200))
    thread, process = threading.main_thread(), multiprocessing.current_process()
    show("threads", [each.name for each in threading.enumerate()], thread.native_id == os.getpid())
    show("process", process.name, process.pid == os.getpid(), multiprocessing.get_start_method(True))
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    show("rank", getenv(b"RANK"), subprocess.check_output("echo $RANK", shell=True))


def show_torch():
    show("torch", torch.get_num_threads(), torch.get_num_interop_threads(), torch.get_default_dtype())
    torch.distributed.init_process_group("gloo")
    draws = [None, None]
    torch.distributed.all_gather_object(draws, [random.random(), numpy.random.rand(), float(torch.rand(1))])
    show("random numbers differ", [first != second for first, second in zip(*draws, strict=True)])
    torch.distributed.destroy_process_group()
    samples = [Sample(number) for number in range(4)]
    loader = torch.utils.data.DataLoader(samples, 2, num_workers=1, collate_fn=list)
    show("loaded", [[each.number for each in batch] for batch in loader], pickle.dumps(samples[0]))


def show_spawned_worker():
    context = multiprocessing.get_context("spawn")
    worker = context.Process(target=in_worker, args=(queue := context.Queue(),))
    worker.start()
    sample, *seen = queue.get()
    worker.join()
    show("spawned", type(sample) is Sample, seen, worker.exitcode)


if __name__ == "__main__":
    show_interpreter()
    show_process()
    show_torch()
    if RANK == "0":
        show_spawned_worker()
    atexit.register(show, "exit handler")
