"""The commit to resume from, as this rank sees it. A part is asked for only when it is needed."""

from __future__ import annotations

import json

import numpy as np

from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.reshard.boxes import Box, contains, index_in, overlap, shape_of, volume, whole
from dlaunch.launcher.commits.client import CommitClient, ResumePoint, StateError
from dlaunch.state.fit import Forms
from dlaunch.state.parts import Bits, PartReader
from dlaunch.state.snapshot import piece_name
from dlaunch.state.values import Node

Holders = dict[Box, list[tuple[int, int]]]  # the ranks that had a box, and which of their pieces it was


class CommitReader:
    def __init__(self, client: CommitClient, point: ResumePoint, rank: int, size: int) -> None:
        self._client, self._point = client, point
        self.is_resized = point.world_size != size
        self.is_new_rank = rank >= point.world_size
        self._rank, self._source = rank, rank % point.world_size
        self._own: dict[int, PartReader] = {}
        self._shared: list[PartReader] = []
        self._holders: dict[int, Holders] = {}
        metadata = self._own_part(self._source).metadata
        self.tree: dict[str, Node] = json.loads(metadata["tree"])
        self.generators: dict[str, Node] = json.loads(metadata["generators"])
        self.shardings: list[Node] = json.loads(metadata["shardings"])
        self.own_paths: list[str] = json.loads(metadata["own"])
        self.initial: Forms = json.loads(metadata["initial"])

    def read(self, node: Node, box: Box) -> Bits:
        """That box of a committed array; in the part's own memory, if one part has all of it."""
        shape = tuple(node["shape"])
        if not volume(box):
            return np.empty(shape_of(box), DTYPES[node["dtype"]].storage)
        if node.get("shared"):
            return _cut(self._replicated(node), whole(shape), box)
        if "sharding" not in node:
            return _cut(self._piece(node, self._source, 0, shape), whole(shape), box)
        pieces = [
            (held, self._piece(node, *self._nearest(holders), shape_of(held)))
            for held, holders in self._holders_of(node["sharding"]).items()
            if all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(held, box, strict=True))
        ]
        if contains(pieces[0][0], box):
            return _cut(pieces[0][1], pieces[0][0], box)
        result = np.empty(shape_of(box), pieces[0][1].dtype)
        for held, piece in pieces:
            common = overlap(held, box)
            result[index_in(box, common)] = _cut(piece, held, common)
        return result

    def _nearest(self, holders: list[tuple[int, int]]) -> tuple[int, int]:
        """The part that is open already, or else one that spreads the readers over the copies."""
        return next((h for h in holders if h[0] == self._source), holders[self._rank % len(holders)])

    def _holders_of(self, sharding: int) -> Holders:
        if sharding not in self._holders:
            holders = self._holders[sharding] = {}
            for rank, boxes in self.shardings[sharding]["boxes"]:
                for index, box in enumerate(boxes):
                    holders.setdefault(tuple(map(tuple, box)), []).append((rank, index))
        return self._holders[sharding]

    def _own_part(self, rank: int) -> PartReader:
        if rank not in self._own:
            self._own[rank] = PartReader(self._client.read_own(rank))
        return self._own[rank]

    def _piece(self, node: Node, rank: int, index: int, shape: tuple[int, ...]) -> Bits:
        bits = self._own_part(rank).view(piece_name(node["name"], index), DTYPES[node["dtype"]], shape)
        if bits is None:
            raise StateError(
                f"rank {rank} did not commit its piece of {node['name']}; "
                "every rank must keep a sharded array, under the same path"
            )
        return bits

    def _replicated(self, node: Node) -> Bits:
        for index in range(self._point.shared_parts):
            if index == len(self._shared):
                self._shared.append(PartReader(self._client.read_shared(index)))
            bits = self._shared[index].view(node["name"], DTYPES[node["dtype"]], tuple(node["shape"]))
            if bits is not None:
                return bits
        raise StateError(
            f"the commit lacks {node['name']}, because the ranks' replicated values differed in their keys "
            "or shapes; name in replicated= only what is the same on all ranks"
        )


def _cut(bits: Bits, outer: Box, inner: Box) -> Bits:
    return bits if outer == inner else bits[index_in(outer, inner)]
