"""Random layouts, and what they mean in serial NumPy. Nothing here uses the planner."""

import numpy as np
from suite import UFUNCS

from dlaunch import Mesh, Partial, Replicate, Shard


def random_mesh(random, size):
    while np.prod(shape := random.integers(1, min(size, 4) + 1, random.integers(1, 4))) > size:
        pass
    return Mesh(random.permutation(size)[: np.prod(shape)].reshape(shape))


def random_placements(random, mesh, ndim, ops):
    choices = [Replicate(), *(Partial(op) for op in ops)]
    choices += [Shard(int(axis)) for axis in random.integers(-ndim, ndim, 2)] if ndim else []
    return [choices[index] for index in random.integers(len(choices), size=len(mesh.shape))]


def random_case(random, size):
    """A shape, and two layouts that half the time share their mesh."""
    shape = tuple(random.choice([0, 1, 2, 3, 5, 7, 11], random.integers(4), p=[0.04, *[0.16] * 6]).tolist())
    ops = random.choice(list(UFUNCS), random.integers(1, 3)).tolist()
    mesh = random_mesh(random, size)
    meshes = mesh, mesh if random.random() < 0.5 else random_mesh(random, size)
    return shape, *((mesh, random_placements(random, mesh, len(shape), ops)) for mesh in meshes)


def random_pieces(random, shape, mesh, placements):
    """Each rank's piece. Every term of a Partial is a value of its own."""
    terms = [n if isinstance(p, Partial) else 1 for n, p in zip(mesh.shape, placements, strict=True)]
    values = random.choice([-2.0, -1.0, 0.5, 1.0, 2.0], (*terms, *shape))
    pieces = {}
    for rank, place in zip(mesh.ranks, np.ndindex(mesh.shape), strict=True):
        piece = np.array(values[tuple(np.mod(place, terms))])
        for index, parts, placement in zip(place, mesh.shape, placements, strict=True):
            if isinstance(placement, Shard):
                piece = np.array_split(piece, parts, placement.axis)[index]
        pieces[rank] = piece
    return pieces


def assembled(pieces, mesh, placements):
    """The array that the pieces stand for. It also checks that copies agree and shards follow the rule."""

    def join(grid, placements):
        if not placements:
            return pieces[int(grid)]
        parts, placement = [join(row, placements[1:]) for row in grid], placements[0]
        if isinstance(placement, Shard):
            whole = np.concatenate(parts, placement.axis)
            assert [p.shape for p in parts] == [
                p.shape for p in np.array_split(whole, len(parts), placement.axis)
            ]
            return whole
        if isinstance(placement, Partial):
            total = UFUNCS[placement.op].reduce(np.stack(parts))
            return total / len(parts) if placement.op == "avg" else total
        for part in parts:
            assert_close(part, parts[0])
        return parts[0]

    return join(np.reshape(mesh.ranks, mesh.shape), placements)


def assert_close(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=1e-12, atol=1e-12)
