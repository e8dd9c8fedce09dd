"""What a State holds comes back as it was, and what it cannot hold or restore is refused by its path."""

import collections
import json
import random
import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dlaunch.launcher.commits.client import StateError


class Pair(NamedTuple):
    left: Any
    right: Any


class Queue:
    """Its state_dict hands out its own list, which loading clears."""

    def __init__(self, *items):
        self.items = list(items)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items.clear()
        self.items.extend(state["items"])


def described(value):
    """Equal only for values of the same types, order and bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), described(list(value.items()))
    return type(value), [described(item) for item in value] if isinstance(value, list | tuple) else repr(
        value
    )


DTYPES = st.sampled_from(["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
SCALARS = st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats() | st.text(max_size=3)
KEYS = st.sampled_from([1, "1", "a", "a/1", "__metadata__", None, 2.5, (1, ("b",)), 2**70, "dict"])
TREES = st.recursive(
    SCALARS | ARRAYS | ARRAYS.map(np.transpose) | DTYPES.map(np.dtype).flatmap(arrays.from_dtype),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        *(
            st.dictionaries(KEYS, inner, max_size=4).map(kind)
            for kind in (dict, collections.OrderedDict, lambda d: collections.defaultdict(list, d))
        ),
    ),
    max_leaves=10,
)


@settings(max_examples=100)
@given(own=TREES, shared=TREES, size=st.integers(1, 3), new_size=st.integers(1, 4))
def test_any_tree_comes_back_from_parts_that_safetensors_opens(agent, own, shared, size, new_size):
    agent.parts, agent.point = {}, None
    agent.restart(size)
    for rank in range(size):
        state = agent.state({"__metadata__": None, "a": None}, ["a"], rank=rank)
        state.update({"__metadata__": own, "a": shared})
        state.commit()
    for part in agent.parts.values():
        safetensors.deserialize(bytes(part))
        header = json.loads(part[8 : 8 + int.from_bytes(part[:8], "little")])
        json.loads(header["__metadata__"].get("tree", "0"), parse_constant=pytest.fail)
    agent.restart(new_size)
    state = agent.state({"__metadata__": None, "a": None}, ["a"], rank=new_size - 1)
    assert described([state["__metadata__"], state["a"]]) == described([own, shared])


def test_other_tools_read_the_values_by_their_paths(agent):
    weight = np.arange(6, dtype=">f4").reshape(2, 3).T
    agent.state({"model": {"layer.weight": weight}, "mask": [np.ones(3, bool)]}, ["model"]).commit()
    own, shared = (dict(safetensors.deserialize(bytes(agent.parts[name]))) for name in ("rank-0", "shared-0"))
    assert shared == {
        "model/layer.weight": {"dtype": "F32", "shape": [3, 2], "data": weight.astype("<f4").tobytes()}
    }
    assert own["mask/0"] == {"dtype": "BOOL", "shape": [3], "data": b"\1\1\1"}


def test_a_nodes_ranks_share_the_replicated_arrays_evenly_and_every_node_has_them_all(agent):
    values = {"w": [np.ones(size, np.uint8) for size in (9000, 1000, 4000, 5000, 8000)]}
    agent.restart(6, local_size=3)
    for node in (range(3), range(3, 6)):
        for rank in node:
            agent.state(values, ["w"], rank=rank).commit()
        shares = [safetensors.deserialize(bytes(agent.parts[f"shared-{index}"])) for index in range(3)]
        assert [sum(len(tensor["data"]) for _, tensor in share) for share in shares] == [9000] * 3
        assert b'"w/0":' not in agent.parts[f"rank-{node[0]}"]


def test_mutable_values_are_restored_in_place(agent):
    def values(x):
        base = np.full((4, 4), x)
        return {"view": base[::2, 1:], "tuple": ([x], {"a": np.array(x)}), "counts": collections.Counter(a=x)}

    given = values(0)
    state = agent.resumed(values(7), given)
    assert described(given) == described(values(7))
    assert all(state[key] is given[key] for key in ("view", "counts"))
    assert given["view"].base[1].tolist() == [0] * 4


def test_values_may_change_their_form_as_the_script_runs(agent):
    def values():
        return {"log": [], "scores": {}, "best": None, "pool": np.zeros(0), "queue": Queue(), "gone": 1}

    state = agent.state(values())
    state["log"].append(1.5)
    state["scores"][3] = [np.ones(2)]
    state["queue"].items += [1, np.ones(1)]
    state.update(best=np.ones((2, 3), order="F"), pool=np.ones(3))
    del state["gone"]
    state.commit()
    agent.restart()
    resumed = agent.state(given := values())
    assert described(given["queue"].items) == described([1, np.ones(1)])
    assert described({**resumed, "queue": 0}) == described({**state, "queue": 0})
    assert resumed["log"] is given["log"]
    assert resumed["best"].flags.f_contiguous


def test_tied_arrays_are_written_once(agent):
    weight, given = np.arange(5000.0), np.zeros(5000)
    state = agent.resumed({"a": weight, "b": weight[:]}, {"a": given, "b": given}, replicated=["b"])
    assert sum(map(len, agent.parts.values())) < 1.3 * weight.nbytes
    assert state["a"] is state["b"] is given
    assert (given == weight).all()


def test_values_that_began_as_one_and_have_parted_stay_apart(agent):
    def values():
        return dict.fromkeys("ab", np.zeros(2)) | {name: log for log in [[]] for name in "cd"}

    state = agent.state(values())
    state.update(b=np.ones(2), d=[1])
    state.commit()
    agent.restart()
    assert described(dict(agent.state(values()))) == described(dict(state))


def test_a_key_that_is_set_before_the_loop_is_an_initial_value(agent):
    for resumes in (False, True):
        state = agent.state({}, ["weights"])
        state["weights"], state["queue"] = (weights := np.zeros(2)), Queue()
        state["launches"] = state.get("launches", 0) + 1
        assert ("last" in state) == resumes
        for step in state.steps(2 + 2 * resumes):
            weights += 1
            state["queue"].items.append(step)
            state["last"] = state.get("last", np.zeros(1)) + step
        agent.restart()
    assert (weights.tolist(), state["queue"].items) == ([4, 4], [0, 1, 2, 3])
    assert (state["launches"], state["last"].item()) == (2, 6)
    assert agent.is_restored


def test_an_object_that_was_added_must_be_given_again(agent):
    state = agent.state({})
    state["queue"] = Queue(1)
    state.commit()
    agent.restart()
    with pytest.raises(StateError, match="holds queue, which cannot be made"):
        next(agent.state({}).steps(1))


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"b": [0, {1, 2}]}, "a/b/1, which is of type set"),
        (Queue(print), "a/items/0, which is of type builtin_function"),
        (Queue, "a, which is of type type"),
        ({frozenset(): 1}, "a, which has a key of type frozenset"),
        ((np.array([None]),), "a/0: arrays of dtype object cannot be kept"),
        (np.ma.zeros(2), "a: a masked array"),
        (random.SystemRandom(), "a, which is of type SystemRandom"),
        (LOOP, "a: it contains itself"),
    ],
)
def test_anything_else_is_refused_by_its_path(agent, value, message):
    with pytest.raises(StateError, match=f"cannot keep {message}"):
        agent.state({"a": value})
    with pytest.raises(StateError, match=f"cannot keep {message}"):
        agent.state({})["a"] = value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": 1}, "new is in the script, but not in the commit"),
        ({"net": {}}, "net/w is in the commit, but not in the script"),
        ({"net": {"w": np.zeros(2), "v": 0}}, "net/v is in the script, but not in the commit"),
        ({"net": {"w": np.zeros(3)}}, "net/w is a numpy array of float64 with shape (2,) in the commit"),
        ({"net": {"w": np.zeros(2, "f4")}}, "but a numpy array of float32 with shape (2,) in the script"),
        ({"net": {"w": 0.0}}, "but a scalar in the script"),
        ({"queue": Queue(1, 2)}, "queue/items is a list of 1 in the commit, but a list of 2"),
        ({"queue": [1]}, "queue is an object with a state_dict in the commit"),
    ],
)
def test_a_commit_that_no_longer_fits_changes_nothing_and_names_the_path(agent, change, message):
    def values(x):
        return {"first": np.full(2, x), "net": {"w": np.full(2, x)}, "queue": Queue(x)}

    given = values(0.0) | change
    with pytest.raises(StateError, match=re.escape(message)):
        agent.resumed(values(1.0), given)
    assert not given["first"].any()


def test_a_value_that_the_script_no_longer_gives_is_an_error(agent):
    with pytest.raises(StateError, match="b is in the commit, but not in the script"):
        agent.resumed({"a": 1, "b": 2}, {"a": 1})


def test_a_later_format_is_refused(agent):
    agent.state({}).commit()
    agent.parts["rank-0"] = agent.parts["rank-0"].replace(b'"dlaunch":"1"', b'"dlaunch":"2"')
    agent.restart()
    with pytest.raises(StateError, match="has format 2, and this dlaunch reads format 1"):
        agent.state({})


def test_a_new_rank_has_an_old_ranks_values_but_its_own_generators(agent, capsys):
    def state_of(rank):
        random.seed(rank)
        generators = {"own": np.random.default_rng(rank), "data": np.random.default_rng(9)}
        return agent.state({"x": np.full(1, rank), "w": np.zeros(1), **generators}, ["w", "data"], rank=rank)

    def draws(state):
        return random.random(), state["own"].random(), state["data"].random()

    agent.restart(2)
    expected = []
    for rank in range(2):
        state = state_of(rank)
        for _ in state.steps(1):
            draws(state)
        expected.append(draws(state))
    expected += [(*draws(state_of(rank))[:2], expected[0][2]) for rank in (2, 3)]
    agent.restart(4)
    for rank in range(4):
        state = state_of(rank)
        assert [name for name in agent.reads if "rank" in name] == [f"rank-{rank % 2}"]
        next(state.steps(2))
        assert (state["x"].item(), draws(state)) == (rank % 2, expected[rank])
    (said,) = capsys.readouterr().err.splitlines()
    assert re.search("from 2 to 4 ranks.* exactly: x, own\\. .*replicated=", said)
