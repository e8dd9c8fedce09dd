"""torch's dispatcher for a device: the CPU's kernels run, and each storage remembers its device."""

import threading

import torch
from torch.overrides import TorchFunctionMode

from . import runtime
from .torch_core import DEVICES, TYPE

_CPU = torch.device("cpu")
_NAMING_DEVICES = ("device", "_parse_to")  # these take one, and make no tensor
_MIXING_DEVICES = ("copy_", "__setitem__", "__getitem__", "__set__", "_has_compatible_shallow_copy_type")
_IN_PLACE = tuple(f"__{name}__" for name in ("iadd", "isub", "imul", "itruediv", "idiv", "setitem"))
_Generator = torch.Generator


def _tensors(value):
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return [value] if is_dense and not torch.nn.parameter.is_lazy(value) else []
    return [tensor for one in value for tensor in _tensors(one)] if isinstance(value, list | tuple) else []


def _index_of(tensor):
    return getattr(tensor.untyped_storage(), "stand_in_index", None)


def _index_named(device):
    device = torch.device(TYPE, device) if isinstance(device, int) else torch.device(device)
    return DEVICES.checked(device.index) if device.type == TYPE else None


def _placed(tensor, index):
    if index is not None:
        getattr(torch, TYPE)._lazy_init()
        tensor.untyped_storage().stand_in_index = index
    return tensor


def _moved(tensor, index, dtype=None, copy=False):
    moved = tensor.to(dtype or tensor.dtype, copy=copy or index != _index_of(tensor))
    return _placed(moved, index)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        return _moved(tensor, _index_of(args[0]), dtype, copy)
    return _moved(tensor, _index_named(device) if device else _index_of(tensor), dtype, copy)


def _numpy(tensor, force=False):
    if not force:
        raise TypeError(f"can't convert {TYPE} device type tensor to numpy")
    return tensor.numpy(force=True).copy()


_FOR_ANY = {
    "to": _to,
    "cpu": lambda tensor: _moved(tensor, None),
    TYPE: lambda tensor, device=None, **_: _moved(tensor, _index_named(TYPE if device is None else device)),
    "pin_memory": torch.clone,
}
_FOR_DEVICE = {
    "device": lambda tensor: torch.device(TYPE, _index_of(tensor)),
    "is_cpu": lambda tensor: False,
    f"is_{TYPE}": lambda tensor: True,
    "get_device": _index_of,
    "data_ptr": lambda tensor: runtime.device_address(tensor.data_ptr(), _index_of(tensor)),
    "numpy": _numpy,
}


class Dispatcher(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        inputs = _tensors([*args, *kwargs.values()])
        if inputs and args and args[0] is inputs[0]:
            if name in _FOR_ANY:
                return _FOR_ANY[name](*args, **kwargs)
            if name in _FOR_DEVICE and _index_of(args[0]) is not None:
                return _FOR_DEVICE[name](*args, **kwargs)
        if name in _NAMING_DEVICES:
            return function(*args, **kwargs)
        places = [_index_of(tensor) for tensor in inputs]
        index = next((place for place in places if place is not None), None)
        if name not in _MIXING_DEVICES and any(t.dim() and _index_of(t) != index for t in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            index = _index_named(kwargs["device"])
            kwargs["device"] = kwargs["device"] if index is None else _CPU
            if name in ("as_tensor", "asarray") and (index is not None or inputs):
                return _moved(function(*args, **kwargs), index)
        if index is None:
            return function(*args, **kwargs)
        return _run(name, lambda: function(*args, **kwargs), inputs, index)


def _run(name, call, inputs, index):
    """A graph under capture notes the call. What it would write to an input waits for a replay."""
    graph = DEVICES.current_stream(index).graph
    if graph and (name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))):
        graph.steps.append(call)
        return inputs[0]
    result, given = call(), {id(tensor.untyped_storage()) for tensor in inputs}
    new = {
        n: _placed(t, index) for n, t in enumerate(_tensors(result)) if id(t.untyped_storage()) not in given
    }
    if graph and new:
        graph.steps.append(lambda: [new[n].copy_(t) for n, t in enumerate(_tensors(call())) if n in new])
    return result


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)

    def __subclasscheck__(cls, kind):
        return issubclass(kind, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    device = None

    def __new__(cls, device="cpu"):
        if (index := _index_named(device)) is None:
            return _Generator(device)
        self = super().__new__(cls)
        self.device = torch.device(TYPE, index)
        return self

    def __init__(self, device="cpu"):
        pass


def place_tensors(_):
    setattr(torch._C, f"_has_{TYPE}", True)
    torch.Generator = Generator
    Dispatcher().__enter__()
    bootstrap = threading.Thread._bootstrap_inner

    def with_dispatcher(thread):  # a mode is a thread's own
        with Dispatcher():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = with_dispatcher
