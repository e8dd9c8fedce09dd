"""One framework's view of the devices: addresses, streams and graphs, as libraries/core.h reads them."""

import ctypes
import os
import threading
import time

BUILD = os.environ["STAND_IN_BUILD"]
_IS_ON_HOST = BUILD == "intel"  # the real oneCCL takes plain addresses, and no queue
_DEVICE_BIT, _INDEX_SHIFT = 1 << 62, 52

_Run, _Release = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p), ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Capture = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def device_count():
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return int(os.environ["STAND_IN_DEVICES"]) if mask is None else len(list(filter(None, mask.split(","))))


def device_address(address, index):
    return address if _IS_ON_HOST or not address else address | _DEVICE_BIT | index << _INDEX_SHIFT


class Stream(ctypes.Structure):
    _fields_ = (("is_current", ctypes.c_int), ("capture", _Capture))
    graph = None  # that it is captured into

    @property
    def handle(self):
        return 0 if _IS_ON_HOST else ctypes.addressof(self)


class Event:
    def __new__(cls, *_, **__):
        return super().__new__(cls)

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


class Graph:
    def __init__(self):
        self.steps, self._releases = [], []

    def begin(self, stream):
        stream.graph, stream.capture = self, _Capture(self._capture)

    def end(self, stream):
        stream.graph, stream.capture = None, _Capture()

    def _capture(self, run, release, call):
        self.steps.append(lambda: _check(_Run(run)(call)))
        self._releases.append((_Release(release), call))

    def reset(self):
        self.steps.clear()
        while self._releases:
            release, call = self._releases.pop()
            release(call)

    __del__ = reset

    def replay(self):
        for step in self.steps:
            step()


def _check(code):
    if code:
        raise RuntimeError(f"a captured collective failed with {code}")


class Runtime:
    """Calls that change or wait for a device are written to STAND_IN_LOG, as the drivers' are."""

    def __init__(self, name):
        self._name, self._thread, self._current = name, threading.local(), {}
        self.streams = []

    def log(self, call, argument):
        if path := os.environ.get("STAND_IN_LOG"):
            with open(path, "a") as file:
                print(os.getpid(), f"{self._name}.{call}", argument, file=file)

    def checked(self, index):
        """None and -1 are the current device."""
        if index is None or index < 0:
            return getattr(self._thread, "device", 0)
        if index >= device_count():
            raise RuntimeError(f"invalid device ordinal {index}")
        return index

    def device(self):
        return self.checked(None)

    def exchange_device(self, index):
        before, self._thread.device = self.device(), self.checked(index)
        return before

    def set_device(self, index):
        self.exchange_device(index)
        self.log("set_device", index)

    def synchronize(self, index=None):
        self.log("synchronize", self.checked(index))

    def empty_cache(self):
        self.log("empty_cache", self.device())

    def new_stream(self, index=None):
        stream = Stream()
        stream.index, stream.id = self.checked(index), len(self.streams)
        self.streams.append(stream)
        return stream

    def current_stream(self, index=None):
        if (index := self.checked(index)) not in self._current:
            self.set_stream(self.new_stream(index))
        return self._current[index]

    def set_stream(self, stream):
        self._current.get(stream.index, stream).is_current = False
        self._current[stream.index], stream.is_current = stream, True
