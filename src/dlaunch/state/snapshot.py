"""From a script's values to the two parts that a rank writes.

The own part has the whole tree with its scalars, and the rank's own arrays and pieces. The shared part has
the rank's share of the replicated arrays. No array is copied before the parts are written.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

from dlaunch.collectives.errors import UsageError
from dlaunch.collectives.reshard.boxes import shape_of
from dlaunch.launcher.commits.client import StateError
from dlaunch.state import frameworks, plain
from dlaunch.state.parts import METADATA, PartWriter, Tensor, to_json
from dlaunch.state.values import Array, Generator, Node, Scope, Sharding, Stateful, Wrapped

T = TypeVar("T")

GENERATORS = "__generators__"
_MOST_OWN_PATHS = 20  # for a message
_CONTAINERS = (dict, list, tuple)
_OWN, _REPLICATED = Scope.OWN, Scope.REPLICATED  # an enum's members are slow to look up


class Wrappers:
    """Keeps each object's wrapper from one snapshot to the next, since it may have learned something."""

    def __init__(self) -> None:
        self._objects: dict[int, tuple[object, Stateful]] = {}

    def wrap(self, value: object) -> Wrapped | None:
        if known := self._objects.get(id(value)):
            return known[1]
        if isinstance(wrapped := frameworks.wrap(value), Stateful):
            self._objects[id(value)] = value, wrapped
        return wrapped

    def keep_only(self, objects: Collection[int]) -> None:
        self._objects = {key: self._objects[key] for key in objects}


class Snapshot:
    def __init__(
        self, values: Mapping[str, Any], replicated: Collection[str], wrappers: Wrappers, rank: int, size: int
    ) -> None:
        self._replicated, self._wrappers, self._rank, self._size = replicated, wrappers, rank, size
        self.arrays: list[Array] = []  # these also keep temporary arrays' addresses from being used again
        self.objects: set[int] = set()
        self.named: set[str] = set()  # those of `replicated` that were found
        self._own: dict[str, Tensor] = {}
        self._shared: list[Tensor] = []
        self._names = {METADATA}
        self._array_types: dict[type, Any] = {}  # with their wrappers: a short cut for most values
        self._nodes: dict[Hashable, Node] = {}
        self._shardings: dict[Sharding, int] = {}
        self._own_paths: dict[str, None] = {}
        self._replicated_addresses: set[int] = set()
        self._optimizers: list[tuple[Node, Stateful, str, Scope, str]] = []
        self.tree = {key: self._encode_value(key, value) for key, value in values.items()}
        for arguments in self._optimizers:
            self._fill(*arguments)

    def parts(
        self, local_rank: int, local_size: int, metadata: dict[str, str]
    ) -> tuple[PartWriter, PartWriter]:
        for sharding in self._shardings:
            if sharding.rank != self._rank:
                raise StateError(
                    f"rank {self._rank} has a sharded array whose framework calls it rank {sharding.rank}; "
                    "initialise the framework with dlaunch's RANK and WORLD_SIZE"
                )
        generators = {
            name: self._encode(generator.get(), f"{GENERATORS}/{name}", Scope.INTERCHANGEABLE, GENERATORS)
            for framework in frameworks.in_use()
            for name, generator in framework.global_generators().items()
        }
        described = {
            "tree": to_json(self.tree),
            "generators": to_json(generators),
            "shardings": f"[{','.join(sharding.json for sharding in self._shardings)}]",
            "own": to_json(list(self._own_paths)),
        }
        share = share_of(self._shared, local_rank, local_size)
        return PartWriter(self._own.values(), described | metadata), PartWriter(share, {})

    def _encode_value(self, key: str, value: object) -> Node:
        try:
            return self._encode(value, key, Scope.OWN, "")
        except RecursionError:
            raise StateError(f"State cannot keep {key}: it contains itself") from None

    def _encode(self, value: Any, path: str, scope: Scope, owner: str) -> Node:
        """`owner` is the path of the list or object that this is in, for which a message names the whole."""
        if path in self._replicated and path not in self.named:  # a state_dict has its object's path
            self.named.add(path)
            scope = Scope.REPLICATED
        if (kind := type(value)) in self._array_types:
            return self._encode_array(self._wrapped(self._array_types[kind], value, path), path, scope, owner)
        if kind is not dict and (node := plain.encode_scalar(value)) is not plain.NOT_A_SCALAR:
            if scope is _OWN:
                self._note_own(owner or path)
            return node
        if kind is dict or (isinstance(value, _CONTAINERS) and not hasattr(kind, "state_dict")):
            return self._encode_container(value, path, scope, owner)
        wrapped = self._wrapped(self._wrappers.wrap, value, path)
        if isinstance(wrapped, Array):
            self._array_types[kind] = frameworks.wrapper(kind)  # type: ignore[arg-type]
            return self._encode_array(wrapped, path, scope, owner)
        if isinstance(wrapped, Generator):
            if scope is _OWN:
                self._note_own(owner or path)
            state = self._encode(wrapped.get(), path, Scope.INTERCHANGEABLE, path)
            return {"generator": wrapped.kind, "state": state, "replicated": scope is _REPLICATED}
        if isinstance(wrapped, Stateful):
            self.objects.add(id(value))
            return self._encode_object(wrapped, path, scope, owner)
        raise StateError(
            f"State cannot keep {path}, which is of type {type(value).__name__}. It takes arrays, "
            "generators, objects with state_dict and load_state_dict, JSON's scalars, "
            "and dicts, lists and tuples of these"
        )

    def _wrapped(self, wrap: Callable[[Any], T], value: object, path: str) -> T:
        try:
            return wrap(value)
        except UsageError as error:  # of the collectives' array libraries, whose advice is for sending
            reason = str(error).partition(";")[0].replace("be sent", "be kept")
            raise StateError(f"State cannot keep {path}: {reason}") from None
        except Exception as error:
            raise StateError(f"State cannot keep {path}: {error}") from error

    def _encode_container(self, value: Any, path: str, scope: Scope, owner: str) -> Node:
        if isinstance(value, dict):
            items = []
            for key, item in value.items():
                if (node := key if type(key) is str else plain.encode_key(key)) is plain.NOT_A_SCALAR:
                    raise StateError(
                        f"State cannot keep {path}, which has a key of type {type(key).__name__}; "
                        "use strings, numbers or tuples of these"
                    )
                items.append((node, self._encode(item, f"{path}/{key}", scope, owner)))
            return {"dict": items} if type(value) is dict else {"dict": items, **plain.dict_traits(value)}
        nodes = [plain.encode_scalar(item) for item in value]
        others = [index for index, node in enumerate(nodes) if node is plain.NOT_A_SCALAR]
        for index in others:
            nodes[index] = self._encode(value[index], f"{path}/{index}", scope, owner or path)
        if scope is _OWN and len(others) < len(nodes):
            self._note_own(owner or path)
        return nodes if isinstance(value, list) else {"tuple": nodes, **plain.tuple_traits(value)}

    def _encode_object(self, wrapped: Stateful, path: str, scope: Scope, owner: str) -> Node:
        node: Node = {"object": None}
        if wrapped.is_optimizer:
            self._optimizers.append((node, wrapped, path, scope, owner))
        else:
            is_named = scope is _REPLICATED
            self._replicated_addresses.update(wrapped.replicated_addresses(self._size, is_named=is_named))
            self._replicated_addresses.discard(0)  # of an empty parameter
            self._fill(node, wrapped, path, scope, owner)
        return node

    def _fill(self, node: Node, wrapped: Stateful, path: str, outer: Scope, owner: str) -> None:
        scope = wrapped.scope(outer, self._replicated_addresses)
        if scope is _OWN:
            self._note_own(owner or path)
        try:
            state = wrapped.state_dict()
        except Exception as error:
            raise StateError(f"State cannot keep {path}: its state_dict raised {error!r}") from error
        node["object"] = self._encode(state, path, scope, owner or path)
        if (extras := wrapped.extras()) is not None:
            node["extras"] = extras

    def _encode_array(self, array: Array, path: str, scope: Scope, owner: str) -> Node:
        if sharding := array.sharding:
            is_shared = sharding.copies == self._size and bool(sharding.own_boxes)
        else:
            is_shared = scope is _REPLICATED or array.address in self._replicated_addresses
            if scope is _OWN and not is_shared:
                self._note_own(owner or path)
        is_shared = is_shared and 0 not in array.shape
        if (node := self._nodes.get(identity := array.identity)) is None:
            node = self._nodes[identity] = {
                "array": array.library,
                "dtype": array.dtype.name,
                "shape": array.shape,
                **array.traits(),
            }
            self.arrays.append(array)
        elif "shared" in node or not is_shared:
            return node
        else:  # every rank must find it replicated under the same name
            self._own.pop(node["name"])
        name = self._unique(path)
        node["name"] = name
        if sharding:
            node["sharding"] = self._shardings.setdefault(sharding, len(self._shardings))
        if is_shared:
            node["shared"] = True
            self._shared.append(Tensor(name, array.dtype, array.shape, array.savers()[0]))
        else:
            shapes = map(shape_of, sharding.own_boxes) if sharding else [array.shape]
            for index, (shape, save) in enumerate(zip(shapes, array.savers(), strict=True)):
                piece = piece_name(name, index)
                self._own[piece] = Tensor(piece, array.dtype, shape, save)
        return node

    def _unique(self, path: str) -> str:
        """Keys such as 1 and "1" have the same path."""
        while path in self._names:
            path += "~"
        self._names.add(path)
        return path

    def _note_own(self, path: str) -> None:
        if len(self._own_paths) < _MOST_OWN_PATHS:
            self._own_paths[path] = None


def piece_name(name: str, index: int) -> str:
    return f"{name}#{index}" if index else name


def share_of(tensors: list[Tensor], rank: int, ranks: int) -> list[Tensor]:
    return [tensors[index] for index in _divide(tuple([(-t.size, t.name) for t in tensors]), ranks)[rank]]


@functools.lru_cache(maxsize=1)
def _divide(tensors: tuple[tuple[int, str], ...], ranks: int) -> list[list[int]]:
    """Whole tensors, the largest first, each to the rank that has least. All ranks reach the same shares."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(tensors)), key=tensors.__getitem__):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load - tensors[index][0], rank))
    return shares
