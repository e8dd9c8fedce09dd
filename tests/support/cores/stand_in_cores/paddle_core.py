"""What libpaddle has in a build for CUDA or for Kunlunxin's XPUs. The CPU's kernels do the work."""

import ctypes
import functools
import os
import sys
import types

from . import runtime

core = sys.modules["paddle.base.libpaddle"]
KIND = "gpu" if runtime.BUILD == "gpu" else "xpu"
DEVICES = runtime.Runtime("paddle")
_API = {"gpu": "cuda", "xpu": "xpu"}[KIND]
_HOST = core.CPUPlace()
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_NO_KERNELS = ("__new__", "__init__", "__getattribute__", "__setattr__", "__delattr__")
_expected = [None]  # the tracer's place


class Place(core.Place):
    """A tensor's. As in every build, it is no CUDAPlace or XPUPlace, whatever the device."""

    def __init__(self, kind, index=None):
        core.Place.__init__(self)
        self.kind, self.index = kind, index

    def __repr__(self):
        return f"Place({self.kind})" if self.index is None else f"Place({self.kind}:{self.index})"

    def _equals(self, other):
        return repr(self) == repr(other)

    __str__, __eq__, __hash__ = __repr__, _equals, None

    def is_cpu_place(self):
        return False

    def is_gpu_place(self):
        return self.kind == "gpu"

    def is_xpu_place(self):
        return self.kind == "xpu"

    def is_cuda_pinned_place(self):
        return self.kind == "gpu_pinned"

    def is_xpu_pinned_place(self):
        return self.kind == "xpu_pinned"

    def gpu_device_id(self):
        return self.index

    xpu_device_id = gpu_device_id


class DevicePlace(Place):
    def __init__(self, index):
        super().__init__(KIND, DEVICES.checked(index))

    def get_device_id(self):
        return self.index


class PinnedPlace(Place):
    def __init__(self):
        super().__init__(f"{KIND}_pinned")


class Stream:
    def __init__(self, device=None, priority=2, *, stream=None):
        self._stream = stream or DEVICES.new_stream(getattr(device, "index", device))
        self.place, self.idx = DevicePlace(self._stream.index), self._stream.id
        setattr(self, f"{_API}_stream", self._stream.handle)

    def synchronize(self):
        DEVICES.log("wait_for_stream", self._stream.index)


class Graph(runtime.Graph):
    """It captures collectives, and no kernel of Paddle's."""

    @staticmethod
    def begin_capture_with_pool_id(place, mode, pool):
        Graph().begin(DEVICES.current_stream(place.index))

    @staticmethod
    def end_capture():
        graph = DEVICES.current_stream().graph
        graph.end(DEVICES.current_stream())
        return graph


def _flat(values):
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else [value]


def _place_of(tensor):
    return vars(tensor).get("stand_in_place")


def _on_host(value):
    return _HOST if isinstance(value, Place) else value


def _kernel(function):
    """Its results are at the place that it is given, else on its inputs' device."""

    def run(*args, **kwargs):
        given = list(_flat([*args, *kwargs.values()]))
        inputs = [value for value in given if isinstance(value, core.eager.Tensor)]
        place = next((value for value in given if isinstance(value, core.Place)), None)
        if place is None and (place := next(filter(None, map(_place_of, inputs)), None)):
            place = DevicePlace(place.index) if function.__name__ != "detach" else place
        result = function(*map(_on_host, args), **{name: _on_host(value) for name, value in kwargs.items()})
        for tensor in _flat([result]) if isinstance(place, Place) else ():
            if isinstance(tensor, core.eager.Tensor) and not any(tensor is other for other in inputs):
                tensor.stand_in_place = Place(place.kind, place.index)
        return result

    return functools.wraps(function)(run)


def _add_tensors(tensor_type):
    native = dict(vars(tensor_type))
    for name, method in native.items():
        if isinstance(method, _NATIVE) and name not in _NO_KERNELS:
            setattr(tensor_type, name, _kernel(method))

    def create(tensor, *args, **kwargs):
        native["__init__"](tensor, *map(_on_host, args), **{k: _on_host(v) for k, v in kwargs.items()})
        given = [*args, *kwargs.values()]
        sources = [_place_of(value) for value in given if isinstance(value, tensor_type)]
        place = next((value for value in given if isinstance(value, core.Place)), [*sources, _expected[0]][0])
        tensor.stand_in_place = Place(place.kind, place.index) if isinstance(place, Place) else None

    def data_ptr(tensor):
        address, place = native["data_ptr"](tensor), _place_of(tensor)
        return runtime.device_address(address, place.index) if place and place.kind == KIND else address

    tensor_type.__init__, tensor_type.data_ptr = create, data_ptr
    tensor_type.place = property(lambda tensor: _place_of(tensor) or native["place"].__get__(tensor))
    for name in ("grad", "data"):
        setattr(tensor_type, name, property(_kernel(native[name].__get__), native[name].__set__))


def _add_tracer(tracer_type):
    native = vars(tracer_type)["_expected_place"]

    def expect(tracer, place):
        _expected[0] = place
        native.__set__(tracer, _on_host(place))
        if isinstance(place, DevicePlace):
            DEVICES.set_device(place.index)

    tracer_type._expected_place = property(lambda tracer: _expected[0] or native.__get__(tracer), expect)


@functools.cache
def _generator(index):
    DEVICES.log("generator", DEVICES.checked(index))
    return core.Generator()


def _load_libraries():
    """libpaddle is linked against BKCL, and BKCL against the runtime by its soname."""
    paths = (os.path.join(folder, "paddle/libs/libbkcl.so") for folder in sys.path)
    ctypes.CDLL(next(filter(os.path.exists, paths)))


def add_devices(_):
    own = {
        f"is_compiled_with_{_API}": lambda: True,
        f"get_{_API}_device_count": runtime.device_count,
        f"get_{_API}_current_device_id": DEVICES.device,
        f"{_API}_empty_cache": DEVICES.empty_cache,
        f"default_{_API}_generator": _generator,
        f"{_API.upper()}Place": DevicePlace,
        f"{_API.upper()}PinnedPlace": PinnedPlace,
        f"{_API.upper()}Stream": Stream,
        "CUDAGraph": Graph,
    }
    prefix = "_xpu" if KIND == "xpu" else ""
    own[f"{prefix}_device_synchronize"] = DEVICES.synchronize
    own[f"{prefix}_get_current_stream"] = lambda index: Stream(stream=DEVICES.current_stream(index))
    own[f"{prefix}_set_current_stream"] = lambda to: DEVICES.set_stream(
        DEVICES.streams[getattr(to, "idx", to)]
    )
    vars(core).update(own)
    if KIND == "xpu":
        _load_libraries()
    _add_tensors(core.eager.Tensor)
    _add_tracer(core.Tracer)
    for operators in (core.eager.ops, core.pir.ops, core.eager.ops.legacy):
        for name, operator in list(vars(operators).items()):
            if isinstance(operator, types.BuiltinFunctionType):
                setattr(operators, name, _kernel(operator))
