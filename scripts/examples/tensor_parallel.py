"""Train a two-layer network with data and tensor parallelism: dlaunch --nproc 8 tensor_parallel.py

On 8 ranks the mesh is 2 x 4. Its first axis divides the batch of 33, and its second the 10 hidden units.
Neither divides evenly, and any number of ranks, one too, learns the same weights.
"""

from __future__ import annotations

import argparse

import numpy as np

import dlaunch
from dlaunch import DistArray, Mesh, Partial, Replicate, Shard, distribute

BATCH, INPUTS, HIDDEN, OUTPUTS = 33, 6, 10, 3
LEARNING_RATE = 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save", metavar="FILE", help="write the final weights to this .npz file")
    arguments = parser.parse_args()

    comm = dlaunch.init()
    mesh = Mesh(np.arange(comm.size).reshape(1 if comm.size % 2 else 2, -1))
    random = np.random.default_rng(0)  # the same numbers on every rank
    inputs = random.normal(size=(BATCH, INPUTS))
    targets = np.tanh(inputs @ random.normal(size=(INPUTS, OUTPUTS)))

    by_batch = [Shard(0), Replicate()]
    x, y = (distribute(array, mesh, by_batch).local for array in (inputs, targets))
    w1 = distribute(random.normal(0, 0.3, (INPUTS, HIDDEN)), mesh, [Replicate(), Shard(1)])
    w2 = distribute(random.normal(0, 0.3, (HIDDEN, OUTPUTS)), mesh, [Replicate(), Shard(0)])
    widths = comm.all_gather_object(len(w2.local))[: mesh.shape[1]]
    if comm.rank == 0:
        print(f"mesh {mesh.shape}, hidden units {widths}")

    for step in range(1, arguments.steps + 1):
        hidden = np.tanh(x @ w1.local)
        # Each rank's hidden units give one term of the output.
        terms = DistArray.from_local(hidden @ w2.local, mesh, [Shard(0), Partial("sum")])
        error = terms.reshard(by_batch).local - y
        # Dividing by the whole batch, and summing, weighs uneven shares of it rightly.
        slope = error / BATCH
        gradients = x.T @ (slope @ w2.local.T * (1 - hidden**2)), hidden.T @ slope
        for weights, gradient in zip((w1, w2), gradients, strict=True):
            terms = DistArray.from_local(gradient, mesh, [Partial("sum"), weights.placements[1]])
            weights.local -= LEARNING_RATE * terms.reshard(weights.placements).local
        if step == 1 or step % 10 == 0:
            loss = DistArray.from_local(np.sum(error * slope) / 2, mesh, [Partial("sum"), Replicate()]).full()
            if comm.rank == 0:
                print(f"step {step}: loss {loss:.6f}")

    final = {"w1": w1.full(), "w2": w2.full()}
    if arguments.save and comm.rank == 0:
        np.savez(arguments.save, **final)


if __name__ == "__main__":
    main()
