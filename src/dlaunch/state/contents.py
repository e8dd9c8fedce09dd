"""The values in a State, and what of the commit that it resumed from is still to be restored."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from dlaunch.launcher.commits.client import StateError
from dlaunch.state import fit, frameworks
from dlaunch.state.commit_reader import CommitReader
from dlaunch.state.parts import PartWriter, to_json
from dlaunch.state.restore import Restorer
from dlaunch.state.snapshot import Snapshot, Wrappers
from dlaunch.state.values import Array, Generator, Node


class Contents:
    def __init__(self, values: dict[str, Any], replicated: frozenset[str], rank: int, size: int) -> None:
        self._values, self._replicated, self._rank, self._size = values, replicated, rank, size
        self._wrappers = Wrappers()
        self._restorer: Restorer | None = None
        self._unclaimed: dict[str, Node] = {}  # committed keys that the script added after making its State
        self._generators: list[tuple[Generator, Any]] = []
        self._global_generators: dict[str, Any] = {}
        self._has_begun = False
        self._initial: fit.Forms = {"": list(values)}
        self._initial_json = ""
        self._first: Snapshot | None = self._look_at(values)

    @property
    def needs_commit(self) -> bool:
        """Whether it may still read from the commit that it resumed from."""
        return self._restorer is not None

    def resume(self, commit: CommitReader | None) -> None:
        given, self._first = self._first, None
        if not commit or not given:
            return
        fit.check_keys(list(commit.tree), list(given.tree), "", commit.initial)
        self._restorer = Restorer(commit, self._wrappers)
        restored = self._restore(self._restorer, self._values, given)
        self._values = restored
        self._unclaimed = {key: node for key, node in commit.tree.items() if key not in restored}
        self._global_generators = self._restorer.global_generators()
        if not self._unclaimed:
            self.finish_reading()

    def keys(self) -> list[str]:
        return [*self._values, *self._unclaimed]

    def get(self, key: str) -> Any:
        if self._restorer and key in self._unclaimed:
            self._values[key] = self._restorer.value(self._unclaimed[key], None, key)
            self._restorer.apply()
            del self._unclaimed[key]
        return self._values[key]

    def set(self, key: str, value: Any) -> None:
        if key not in self._values:
            given = self._look_at({key: value})
            if self._restorer and key in self._unclaimed:
                # The script is setting itself up again, so this is an initial value.
                value = self._restore(self._restorer, {key: value}, given)[key]
                del self._unclaimed[key]
        self._values[key] = value

    def delete(self, key: str) -> None:
        del (self._unclaimed if key in self._unclaimed else self._values)[key]

    def finish_reading(self) -> None:
        for key in list(self._unclaimed):
            self.get(key)
        if self._restorer:
            self._generators, self._restorer = self._restorer.generators, None

    def begin(self) -> None:
        """Only now are generators restored: setting up, and `iter(loader)`, draw from them."""
        self._has_begun = True
        for generator, state in self._waiting_generators():
            generator.set(state)
        self._generators, self._global_generators = [], {}

    def check_replicated(self) -> None:
        if self._replicated <= self._values.keys():
            return
        if unknown := sorted(self._replicated - self._snapshot(self._values).named):
            raise StateError(
                f"replicated names {unknown[0]!r}, which is not in the State; it has {list(self._values)}. "
                "For a value that comes later, give None at first"
            )

    def parts(self, local_rank: int, local_size: int) -> tuple[tuple[PartWriter, PartWriter], list[Array]]:
        """The rank's own part and its shared one, and the arrays that they will be copied from."""
        self._initial_json = self._initial_json or to_json(self._initial)
        with self._generators_as_committed():
            snapshot = self._snapshot(self._values)
            self._wrappers.keep_only(snapshot.objects)
            return snapshot.parts(local_rank, local_size, {"initial": self._initial_json}), snapshot.arrays

    def _snapshot(self, values: dict[str, Any]) -> Snapshot:
        return Snapshot(values, self._replicated, self._wrappers, self._rank, self._size)

    def _look_at(self, values: dict[str, Any]) -> Snapshot:
        """Refuse what cannot be kept, and note the form of what the script begins with."""
        for key in values:
            if not isinstance(key, str) or not key:
                raise StateError(f"a State's keys are names, such as 'model', not {key!r}")
        snapshot = self._snapshot(values)
        if not self._has_begun:
            for key, node in snapshot.tree.items():
                self._initial |= fit.forms_of(node, key)
            self._initial_json = ""
        return snapshot

    def _restore(self, restorer: Restorer, values: dict[str, Any], given: Snapshot) -> dict[str, Any]:
        committed = {key: node for key, node in restorer.commit.tree.items() if key in values}
        for key, node in committed.items():
            fit.check(node, given.tree[key], key, restorer.commit.initial)
        restorer.learn_from(given.arrays)
        restored = {key: restorer.value(node, values[key], key) for key, node in committed.items()}
        restorer.apply()
        return restored

    def _waiting_generators(self) -> list[tuple[Generator, Any]]:
        if not (states := self._global_generators):
            return self._generators
        found = [pair for each in frameworks.in_use() for pair in each.global_generators(states).items()]
        return [(generator, states[name]) for name, generator in found if name in states] + self._generators

    @contextlib.contextmanager
    def _generators_as_committed(self) -> Iterator[None]:
        """A commit before the first step must pass on the states that are waiting to be restored."""
        waiting = self._waiting_generators()
        fresh = [(generator, generator.get()) for generator, _ in waiting]
        try:
            for generator, state in waiting:
                generator.set(state)
            yield
        finally:
            for generator, state in fresh:
                generator.set(state)
