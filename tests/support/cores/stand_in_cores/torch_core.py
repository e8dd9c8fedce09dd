"""What `torch._C` has in a build for CUDA or for Intel's XPUs, as far as torch.cuda and torch.xpu need it."""

import sys
import types

from . import runtime

TYPE = "xpu" if runtime.BUILD == "intel" else "cuda"
DEVICES = runtime.Runtime("torch")
_TYPE_NUMBER = {"cuda": 1, "xpu": 12}[TYPE]


class StreamBase:
    device_type = _TYPE_NUMBER

    def __new__(cls, priority=0, stream_id=None, **_):
        self = super().__new__(cls)
        stream = DEVICES.new_stream() if stream_id is None else DEVICES.streams[stream_id]
        self.stream_id, self.device_index = stream.id, stream.index
        self.device = sys.modules["torch"].device(TYPE, stream.index)
        setattr(self, {"cuda": "cuda_stream", "xpu": "sycl_queue"}[TYPE], stream.handle)
        return self

    def __eq__(self, other):
        return self.stream_id == other.stream_id

    def query(self):
        return True

    def synchronize(self):
        DEVICES.log("wait_for_stream", self.device_index)


class GraphBase:
    def __new__(cls, keep_graph=False):
        self = super().__new__(cls)
        self._graph = runtime.Graph()
        return self

    def capture_begin(self, **_):
        self._graph.begin(DEVICES.current_stream())

    def capture_end(self):
        self._graph.end(DEVICES.current_stream())

    def replay(self):
        with sys.modules["torch"]._C.DisableTorchFunction(), sys.modules["torch"].no_grad():
            self._graph.replay()

    def reset(self):
        self._graph.reset()


def _properties(index):
    name = "Stand-in GPU"
    return types.SimpleNamespace(name=name, major=9, minor=0, total_memory=1 << 36, multi_processor_count=1)


def _initialise():
    torch = sys.modules["torch"]
    api = getattr(torch, TYPE)
    api.default_generators = tuple(torch.Generator(f"{TYPE}:{n}") for n in range(runtime.device_count()))
    api._get_device_properties = _properties


def add_devices(core):
    functions = {
        "init": _initialise,
        "getDeviceCount": runtime.device_count,
        "getDevice": DEVICES.device,
        "setDevice": DEVICES.set_device,
        "exchangeDevice": DEVICES.exchange_device,
        "maybeExchangeDevice": DEVICES.exchange_device,
        "synchronize": DEVICES.synchronize,
        "emptyCache": DEVICES.empty_cache,
        "getArchFlags": lambda: None,
        "memoryStats": lambda index: {},
        "getCurrentStream": lambda index: (DEVICES.current_stream(index).id, index, _TYPE_NUMBER),
        "getCurrentRawStream": lambda index: DEVICES.current_stream(index).handle,
        "setStream": lambda stream_id, **_: DEVICES.set_stream(DEVICES.streams[stream_id]),
        "isCurrentStreamCapturing": lambda: DEVICES.current_stream().graph is not None,
    }
    vars(core).update({f"_{TYPE}_{name}": function for name, function in functions.items()})
    vars(core).update(
        {
            f"_{TYPE.title()}StreamBase": StreamBase,
            f"_{TYPE.title()}EventBase": runtime.Event,
            f"_{TYPE.upper()}Graph": GraphBase,
            "_xpu_graph_pool_handle" if TYPE == "xpu" else "_graph_pool_handle": lambda: (0, 1),
        }
    )
    if TYPE == "cuda":
        core._cudart, core._host_emptyCache = object(), lambda: None
