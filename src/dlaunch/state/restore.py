"""From a commit back to the script's values. Nothing of the script's is changed before `apply`."""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dlaunch.launcher.commits.client import StateError
from dlaunch.state import frameworks, plain
from dlaunch.state.commit_reader import CommitReader
from dlaunch.state.fit import misfit
from dlaunch.state.snapshot import GENERATORS, Wrappers
from dlaunch.state.values import Array, Examples, Generator, Node, Stateful, Target


class Restorer:
    def __init__(self, commit: CommitReader, wrappers: Wrappers) -> None:
        self.commit, self._wrappers = commit, wrappers
        self.generators: list[tuple[Generator, Any]] = []  # with the states to give them
        self._changes: list[Callable[[], object]] = []
        self._examples: dict[Hashable, Array] = {}
        self._parameters: dict[str, Array] = {}  # by the path of an optimizer's state for each
        self._targets: dict[Hashable, tuple[str, Array]] = {}  # with the name of what each array is given
        self._containers: set[int] = set()
        self._made: dict[str, Any] = {}  # new arrays by name, so that what was one array is one again

    def learn_from(self, arrays: Sequence[Array]) -> None:
        self._examples |= {(array.library, array.device, array.sharding): array for array in arrays}

    def apply(self) -> None:
        changes, self._changes = self._changes, []
        for change in changes:
            change()

    def global_generators(self) -> dict[str, Any]:
        """Their states. A new rank must not repeat the draws of the one whose values it has."""
        nodes = {} if self.commit.is_new_rank else self.commit.generators
        in_use = {name for framework in frameworks.in_use() for name in framework.global_generators()}
        wanted = [name for name in nodes if name == "numpy" or name.partition(".")[0] in in_use]
        states = {name: self.value(nodes[name], None, f"{GENERATORS}/{name}") for name in wanted}
        self.apply()
        return states

    def value(self, node: Node, given: Any, path: str, *, in_object: bool = False) -> Any:
        """What replaces `given`: that same value, if it can be changed in place."""
        kind = plain.kind_of(node)
        if kind == "scalar":
            return plain.decode_scalar(node)
        try:
            if kind in ("dict", "list", "tuple"):
                return self._container(kind, node, given, path, in_object)
            wrapped = None if given is None else self._wrappers.wrap(given)
            if kind == "array":
                return self._array(node, wrapped if isinstance(wrapped, Array) else None, path, in_object)
            if kind == "generator":
                return self._generator(node, wrapped if isinstance(wrapped, Generator) else None, path)
            if not isinstance(wrapped, Stateful):
                raise LookupError
        except LookupError:
            raise StateError(
                f"the commit holds {path}, which cannot be made from the commit alone; "
                "give the State one like it before the first step, to restore it into"
            ) from None
        self._object(node, wrapped, path)
        return given

    def _container(self, kind: str, node: Node, given: Any, path: str, in_object: bool) -> Any:
        old: dict[Any, Any] = {}
        if isinstance(given, dict | list | tuple):
            old = given if isinstance(given, dict) else dict(enumerate(given))
        items = {
            key: self.value(item, old.get(key), f"{path}/{key}", in_object=in_object)
            for key, item in plain.items_of(node)
        }
        if kind == "tuple":
            return plain.new_tuple(node, items.values(), given)
        if not isinstance(given, dict if kind == "dict" else list):
            target = plain.new_dict(node) if kind == "dict" else []
        elif in_object or id(given) in self._containers:
            # A state_dict may hand out the object's own containers, which its loading then clears.
            target = copy.copy(given)
        else:
            self._containers.add(id(given))
            self._changes.append(lambda: _refill(given, items))
            return given
        _refill(target, items)
        return target

    def _array(self, node: Node, given: Array | None, path: str, in_object: bool) -> Any:
        name = node["name"]
        sharding = self.commit.shardings[node["sharding"]] if "sharding" in node else None
        if given and (given.library, given.dtype.name, given.shape) != _form(node):
            given = None
        # What is one array in the script may have become two by the time of the commit.
        if (
            isinstance(given, Target)
            and given.is_writable
            and self._targets.setdefault(given.identity, (name, given))[0] == name
        ):
            target = given
        elif name in self._made and not in_object:
            return self._made[name]
        else:
            like = given or self._parameters.get(path.rpartition("/")[0])
            examples = Examples(like, list(self._examples.values()))
            target = frameworks.named(node["array"]).blank({**node, "sharding": sharding}, examples)
        is_partial = (sharding and sharding["partial"]) or (target.sharding and target.sharding.is_partial)
        if is_partial and not (target.sharding and json.loads(target.sharding.json) == sharding):
            raise misfit(path, "has a Partial placement, so its mesh and placements cannot change")
        value = target.restore(functools.partial(self.commit.read, node), self._changes.append)
        self._made.setdefault(name, value)
        return value

    def _generator(self, node: Node, given: Generator | None, path: str) -> Any:
        if given is None or given.kind != node["generator"]:
            given = frameworks.new_generator(node["generator"])
        if node["replicated"] or not self.commit.is_new_rank:
            self.generators.append((given, self.value(node["state"], None, path)))
        return given.value

    def _object(self, node: Node, given: Stateful, path: str) -> None:
        self._parameters |= {f"{path}/{key}": array for key, array in given.parameters().items()}
        state = self.value(node["object"], given.state_dict(), path, in_object=True)

        def load() -> None:
            try:
                given.load(state)
            except Exception as error:
                raise misfit(path, f"does not take its committed state_dict ({error!r})") from error
            if "extras" in node and not self.commit.is_resized:
                given.load_extras(node["extras"])

        self._changes.append(load)


def _form(node: Node) -> tuple[str, str, tuple[int, ...]]:
    return node["array"], node["dtype"], tuple(node["shape"])


def _refill(target: Any, items: dict[Any, Any]) -> None:
    target.clear()
    if isinstance(target, list):
        target.extend(items.values())
    else:
        for key, item in items.items():  # a Counter's update would add
            target[key] = item
