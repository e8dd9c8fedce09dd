"""CuPy, which is native throughout and does nothing without a GPU. NumPy does its work here."""

import contextlib
import functools
import types

import numpy as np
from stand_in_cores import runtime

__version__ = "stand-in"
_DEVICES = runtime.Runtime("cupy")
_FUNCTIONS = ("arange", "copyto", "empty", "full", "moveaxis", "ones", "zeros")
_METHODS = ("astype", "copy", "fill", "max", "min", "prod", "reshape", "sum", "transpose")


class Device(contextlib.AbstractContextManager):
    def __init__(self, index=None):
        self.id = _DEVICES.checked(index)

    def __enter__(self):
        self._before = _DEVICES.exchange_device(self.id)

    def __exit__(self, *_):
        _DEVICES.exchange_device(self._before)

    def use(self):
        _DEVICES.set_device(self.id)

    def synchronize(self):
        _DEVICES.synchronize(self.id)


class Stream(contextlib.AbstractContextManager):
    def __init__(self, non_blocking=False, *, stream=None):
        self._stream = stream or _DEVICES.new_stream()
        self.ptr = self._stream.handle

    def __enter__(self):
        self._before = _DEVICES.current_stream()
        _DEVICES.set_stream(self._stream)
        return self

    def __exit__(self, *_):
        _DEVICES.set_stream(self._before)

    def synchronize(self):
        _DEVICES.log("wait_for_stream", self._stream.index)

    def begin_capture(self):
        """Of collectives, and of no kernel of CuPy's."""
        runtime.Graph().begin(self._stream)

    def end_capture(self):
        graph = self._stream.graph
        graph.end(self._stream)
        return types.SimpleNamespace(launch=graph.replay)


def _plain(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value._values if isinstance(value, ndarray) else value


def _kernel(function, *args, **kwargs):
    with np.errstate(all="ignore"):
        result = function(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
    if not isinstance(result, np.ndarray | np.generic):
        return result
    views = (arg for arg in args if isinstance(arg, ndarray) and np.may_share_memory(arg._values, result))
    return ndarray(np.asarray(result), next((view.device for view in views), Device()))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, device):
        self._values, self.device = values, device
        self.data = types.SimpleNamespace(ptr=runtime.device_address(values.ctypes.data, device.id))
        for name in ("dtype", "flags", "nbytes", "ndim", "shape", "size", "strides", "item", "tolist"):
            setattr(self, name, getattr(values, name))

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _kernel(getattr(ufunc, method), *args, **kwargs)

    def __len__(self):
        return len(self._values)

    def __repr__(self):
        return repr(self._values)

    def get(self):
        return self._values.copy()

    T = property(lambda self: self.transpose())


def _method(name):
    return lambda *args, **kwargs: _kernel(getattr(np.ndarray, name), *args, **kwargs)


for _name in (*_METHODS, "__getitem__", "__setitem__", "__float__", "__bool__"):
    setattr(ndarray, _name, _method(_name))
globals().update({name: functools.partial(_kernel, getattr(np, name)) for name in _FUNCTIONS})


def asarray(values, dtype=None):
    return values if isinstance(values, ndarray) else ndarray(np.array(values, dtype), Device())


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=_DEVICES.empty_cache)


def _default_rng(seed):
    _DEVICES.log("generator", _DEVICES.device())
    return np.random.default_rng(seed)


random = types.SimpleNamespace(default_rng=_default_rng)
cuda = types.SimpleNamespace(
    Device=Device,
    Stream=Stream,
    runtime=types.SimpleNamespace(is_hip=False),
    get_current_stream=lambda device_id=-1: Stream(stream=_DEVICES.current_stream(device_id)),
)
