"""libpmix's server interface, through ctypes. The layouts have been the same since PMIx 3."""

from __future__ import annotations

import ctypes
import itertools
import os
from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_char_p, c_int, c_size_t, c_uint32, c_void_p

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    Entry = tuple[str, int, Any]  # a key, a type and a value

SUCCESS, NOT_SUPPORTED, _DONE_AT_ONCE = 0, -47, -157
BOOL, STRING, UINT16, UINT32, ARRAY, RANK = 1, 3, 13, 14, 39, 40
_INFO = 24
ALL_RANKS = 2**32 - 2
# Open MPI 4 may hold a PMIx of its own, under other names.
_NAME_PREFIXES = ("", "OPAL_MCA_PMIX3X_")
_MOST_UPCALLS = 64


class PmixError(Exception):
    pass


class Process(Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class _Array(Structure):
    _fields_ = (("type", ctypes.c_uint16), ("size", c_size_t), ("items", c_void_p))


class _Data(ctypes.Union):
    _fields_ = (
        ("flag", ctypes.c_bool),
        ("string", c_char_p),
        ("uint16", ctypes.c_uint16),
        ("uint32", c_uint32),
        ("array", POINTER(_Array)),
        ("largest", c_void_p * 3),
    )


class _Value(Structure):
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class _Info(Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", _Value))


_MEMBERS = {BOOL: "flag", STRING: "string", UINT16: "uint16", UINT32: "uint32", RANK: "uint32"}
_LIST = c_void_p, c_size_t  # where it is, and its length

# How an upcall is answered later, and the upcalls themselves, with their places in the server's table.
_Done = CFUNCTYPE(None, c_int, c_void_p)
_Gathered = CFUNCTYPE(None, c_int, *_LIST, c_void_p, c_void_p, c_void_p)
_WHO = POINTER(Process)
_UPCALLS = {
    "abort": (2, CFUNCTYPE(c_int, _WHO, c_void_p, c_int, c_char_p, *_LIST, _Done, c_void_p)),
    "fence": (3, CFUNCTYPE(c_int, _WHO, c_size_t, *_LIST, *_LIST, _Gathered, c_void_p)),
    "log": (17, CFUNCTYPE(None, _WHO, POINTER(_Info), c_size_t, *_LIST, _Done, c_void_p)),
    # Of these, only the first argument is read.
    **{
        name: (place, CFUNCTYPE(c_int, _WHO))
        for name, place in (("publish", 5), ("lookup", 6), ("unpublish", 7), ("spawn", 8))
    },
}


def _infos(entries: Sequence[Entry]) -> ctypes.Array[_Info]:
    """It keeps alive what it points to."""
    infos = (_Info * len(entries))()
    for info, (key, kind, value) in zip(infos, entries, strict=True):
        info.key, info.value.type = key.encode(), kind
        if kind == ARRAY:
            items = ctypes.cast(_infos(value), c_void_p)
            info.value.data.array = ctypes.pointer(_Array(_INFO, len(value), items))
        else:
            setattr(info.value.data, _MEMBERS[kind], os.fsencode(value) if isinstance(value, str) else value)
    return infos


def strings_in(infos: Any, count: int) -> list[str]:
    values = (info.value for info in infos[:count])
    return [os.fsdecode(value.data.string or b"") for value in values if value.type == STRING]


class Server:
    """Upcalls come on libpmix's own thread, and must not block."""

    def __init__(
        self, path: str, settings: Sequence[Entry], upcalls: Mapping[str, Callable[..., int | None]]
    ) -> None:
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # its plug-ins need its symbols
        found = (each for each in _NAME_PREFIXES if hasattr(self._library, f"{each}PMIx_server_init"))
        if (prefix := next(found, None)) is None:
            raise PmixError(f"{path} has no PMIx_server_init")
        self._prefix = prefix
        libc = ctypes.CDLL(None)
        self._malloc, self._free = libc.malloc, ctypes.cast(libc.free, c_void_p)
        self._malloc.restype = c_void_p
        self._table, self._infos = (c_void_p * _MOST_UPCALLS)(), [_infos(settings)]
        for name, function in upcalls.items():
            place, signature = _UPCALLS[name]
            self._table[place] = ctypes.cast(signature(function), c_void_p)
        self._call("server_init", self._table, self._infos[0], c_size_t(len(settings)))

    def compress(self, function: str, text: str) -> c_char_p:
        """A list of nodes (`regex`) or of their ranks (`ppn`), in the form that `register` takes."""
        result = c_char_p()
        self._call(f"generate_{function}", text.encode(), ctypes.byref(result))
        return result

    def register(self, namespace: bytes, ranks: range, facts: Sequence[Entry]) -> None:
        """`ranks` are those on this node."""
        self._infos.append(infos := _infos(facts))
        name = ctypes.create_string_buffer(namespace, 256)
        self._call("server_register_nspace", name, len(ranks), infos, c_size_t(len(facts)), None, None)
        for rank in ranks:
            user = c_uint32(os.geteuid()), c_uint32(os.getegid())
            self._call("server_register_client", ctypes.byref(Process(namespace, rank)), *user, *[None] * 3)

    def port(self, namespace: bytes, rank: int) -> int:
        """On which it listens, on loopback."""
        env: Any = POINTER(c_char_p)()
        self._call("server_setup_fork", ctypes.byref(Process(namespace, rank)), ctypes.byref(env))
        for variable in itertools.takewhile(bool, (env[index] for index in itertools.count())):
            if variable.startswith(b"PMIX_SERVER_URI") and b";tcp4://" in variable:
                return int(variable.rpartition(b":")[2])
        raise PmixError("it does not listen on IPv4's loopback")

    def end_fence(self, done: Any, context: int, data: bytes) -> None:
        """libpmix frees the copy of `data` when it has read it."""
        copy = self._malloc(c_size_t(len(data))) if data else None
        ctypes.memmove(copy or 0, data, len(data))
        done(SUCCESS, copy, len(data), context, self._free, copy)

    def ping(self, namespace: bytes) -> None:
        """Returns once libpmix's thread has had a turn."""
        value = _Value(BOOL, _Data(flag=True))
        self._call("Store_internal", ctypes.byref(Process(namespace, 0)), b"dlaunch", ctypes.byref(value))

    def _call(self, name: str, *arguments: object) -> None:
        if (status := self._library[f"{self._prefix}PMIx_{name}"](*arguments)) not in (
            SUCCESS,
            _DONE_AT_ONCE,
        ):
            raise PmixError(f"PMIx_{name} returned {status}")
