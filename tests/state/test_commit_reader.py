"""A box of a sharded array is put together from the old ranks' pieces, and from no other part."""

import functools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dlaunch.collectives.arrays.buffer import DTYPES
from dlaunch.collectives.reshard.boxes import index_in, shape_of, whole
from dlaunch.collectives.reshard.layout import Layout, Mesh, Replicate, Shard
from dlaunch.launcher.commits.client import ResumePoint
from dlaunch.state.commit_reader import CommitReader
from dlaunch.state.parts import PartWriter, Tensor
from dlaunch.state.values import Sharding


@st.composite
def layouts(draw, shape):
    rows, columns = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    ranks = np.reshape(draw(st.permutations(range(rows * columns))), (rows, columns))
    placement = st.sampled_from([Replicate(), Shard(0), Shard(1)])
    return Layout(shape, Mesh(ranks), (draw(placement), draw(placement)))


@given(st.tuples(st.integers(1, 7), st.integers(1, 7)), st.data())
def test_each_new_rank_gets_its_box_from_only_the_parts_that_overlap_it(shape, data):
    old, new = (data.draw(layouts(shape)).boxes() for _ in range(2))
    array = np.arange(shape[0] * shape[1]).reshape(shape)
    sharding = Sharding({rank: [box] for rank, box in old.items()}, 0, shape, False)
    metadata = dict.fromkeys(("tree", "generators", "own", "initial"), "{}")

    def read_own(rank):
        read.append(rank)
        save = functools.partial(np.copyto, src=array[index_in(whole(shape), old[rank])])
        tensor = Tensor("a", DTYPES["int64"], shape_of(old[rank]), save)
        writer = PartWriter([tensor], metadata | {"shardings": f"[{sharding.json}]"})
        writer.write(buffer := memoryview(bytearray(writer.size)))
        return buffer

    for rank, box in new.items():
        read = []
        commit = CommitReader(SimpleNamespace(read_own=read_own), ResumePoint(1, len(old), 1), rank, len(new))
        expected = array[index_in(whole(shape), box)]
        node = {"name": "a", "dtype": "int64", "shape": shape, "sharding": 0}
        np.testing.assert_array_equal(commit.read(node, box), expected, strict=True)
        assert read[0] == rank % len(old)
        assert len({old[other] for other in read}) == len(read)
        assert all(np.isin(array[index_in(whole(shape), old[other])], expected).any() for other in read[1:])
