"""JAX's arrays, which cannot be changed: restoring one makes another like it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from dlaunch.collectives.arrays.buffer import DTYPES, dtype_named
from dlaunch.collectives.environment import JobEnvironment
from dlaunch.collectives.reshard.boxes import Box, whole
from dlaunch.state.parts import Bits
from dlaunch.state.values import Array, Defer, Examples, Generator, Node, Read, Sharding, Target, Wrapped

jax = importlib.import_module("jax")  # by name, so that type checking needs no JAX


class JaxArray(Array):
    library = "jax"

    def __init__(self, value: Any) -> None:
        if value.is_deleted():
            raise ValueError("it was donated or deleted; store each step's result, as state[key] = result")
        self.value = value
        self._is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        self._data = data = jax.random.key_data(value) if self._is_key else value
        self.dtype, self.shape = dtype_named(data.dtype.name), tuple(data.shape)
        is_spread = len(data.sharding.device_set) > 1 or isinstance(data.sharding, jax.sharding.NamedSharding)
        # Among several ranks, an array on one rank's devices alone is that rank's own.
        if not data.is_fully_addressable or (is_spread and _is_only_rank()):
            self.sharding = _sharding(data.sharding, self.shape)

    def wait(self) -> None:
        self._data.block_until_ready()

    def traits(self) -> dict[str, Node]:
        if self._is_key:
            return {"key": str(jax.random.key_impl(self.value))}
        return {"weak": True} if self.value.weak_type else {}

    def savers(self) -> Sequence[Callable[[Bits], None]]:
        if not self.sharding:
            return [functools.partial(_save, self._data)]
        shards = {_box(shard.index, self.shape): shard.data for shard in self._data.addressable_shards}
        return [functools.partial(_save, shards[box]) for box in self.sharding.own_boxes]


class _Blank(Target):
    library = "jax"

    def __init__(self, node: Node, placement: Any) -> None:
        self._node, self._placement = node, placement
        self.dtype, self.shape = DTYPES[node["dtype"]], tuple(node["shape"])

    def savers(self) -> Sequence[Callable[[Bits], None]]:
        return ()

    def restore(self, read: Read, defer: Defer) -> Any:
        def piece(box: Box) -> Any:
            return read(box).view(jax.numpy.dtype(self.dtype.name)).copy()  # JAX may keep this memory

        if self._placement is not None:
            value = jax.make_array_from_callback(
                self.shape, self._placement, lambda index: piece(_box(index, self.shape))
            )
        else:
            value = jax.device_put(piece(whole(self.shape)))
        if self._node.get("weak"):  # as Python's scalars are, which decides the dtype of results
            value = jax.lax.convert_element_type_p.bind(
                value, new_dtype=value.dtype, weak_type=True, sharding=None
            )
        return jax.random.wrap_key_data(value, impl=self._node["key"]) if "key" in self._node else value


def wrapper(kind: type) -> Callable[[Any], Wrapped] | None:
    # jax.Array answers only isinstance, and for tracers too.
    is_array = kind.__name__ in ("ArrayImpl", "PRNGKeyArray") and kind.__module__.startswith("jax")
    return JaxArray if is_array else None


def blank(node: Node, examples: Examples) -> Target:
    """Placed as the committed array was, unless the script now puts its own on another mesh."""
    given = examples.like._data if isinstance(examples.like, JaxArray) else None
    committed = _named_sharding(node["sharding"]) if node["sharding"] else None
    if given is None and node["sharding"] and not committed:
        raise LookupError
    if given is not None and given.committed:
        is_elsewhere = not committed or getattr(given.sharding, "mesh", committed.mesh) != committed.mesh
        if is_elsewhere:
            return _Blank(node, given.sharding)
    return _Blank(node, committed)


def global_generators(committed: Collection[str] = ()) -> dict[str, Generator]:
    return {}


@functools.cache
def _is_only_rank() -> bool:
    return (job := JobEnvironment.current()) is None or job.size == 1


def _save(array: Any, target: Bits) -> None:
    np.copyto(target, np.asarray(array).view(target.dtype))


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


@functools.lru_cache(maxsize=1024)
def _sharding(placement: Any, shape: tuple[int, ...]) -> Sharding:
    boxes: dict[int, dict[Box, None]] = {}
    for device, index in placement.devices_indices_map(shape).items():
        boxes.setdefault(device.process_index, {})[_box(index, shape)] = None
    traits = {}
    if isinstance(placement, jax.sharding.NamedSharding):
        mesh = placement.mesh
        traits = {
            "devices": mesh.device_ids.tolist(),
            "of": jax.device_count(),
            "axes": [str(name) for name in mesh.axis_names],
            "types": [kind.name for kind in mesh.axis_types],
            "spec": list(placement.spec),
        }
    return Sharding(
        {rank: list(own) for rank, own in boxes.items()}, jax.process_index(), shape, False, traits
    )


def _named_sharding(node: Node) -> Any:
    """On the committed mesh; with other devices, only a line of them all has a counterpart."""
    if "devices" not in node:
        return None
    ids, devices = np.array(node["devices"]), {device.id: device for device in jax.devices()}
    if node["of"] != len(devices):
        if ids.shape != (node["of"],):
            return None
        ids = np.array(list(devices))
    grid = np.array([devices[number] for number in ids.ravel().tolist()]).reshape(ids.shape)
    types = tuple(jax.sharding.AxisType[name] for name in node["types"])
    spec = [tuple(axes) if isinstance(axes, list) else axes for axes in node["spec"]]
    mesh = jax.sharding.Mesh(grid, tuple(node["axes"]), axis_types=types)
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
