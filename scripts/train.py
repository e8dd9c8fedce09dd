"""Data-parallel training of a small classifier, in NumPy: dlaunch --nproc 8 scripts/train.py

Each rank takes its share of every batch, and the ranks average their gradients. The result is the
same on any number of ranks, up to rounding.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import dlaunch

Array = NDArray[np.float64]
Labels = NDArray[np.int64]

CLASSES, HIDDEN, BATCH = 3, 32, 250
LEARNING_RATE, MOMENTUM = 0.3, 0.9


def spirals(random: np.random.Generator, count: int) -> tuple[Array, Labels]:
    """Points on interleaved spiral arms, each labelled with its arm."""
    labels = random.integers(CLASSES, size=count)
    radius = random.uniform(0.1, 1, count)
    angle = 2 * np.pi * labels / CLASSES + 4 * radius + random.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1), labels


def initial_weights(random: np.random.Generator) -> list[Array]:
    first, second = random.normal(0, 1, (2, HIDDEN)), random.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES))
    return [first, np.zeros(HIDDEN), second, np.zeros(CLASSES)]


def forward(weights: list[Array], points: Array) -> tuple[Array, Array]:
    """The hidden layer, and the probability of each class."""
    w1, b1, w2, b2 = weights
    hidden = np.tanh(points @ w1 + b1)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def summed_gradients(weights: list[Array], points: Array, labels: Labels) -> list[Array]:
    """Of the cross-entropy. Sums, not means, because the ranks' shares of a batch differ in size."""
    hidden, probabilities = forward(weights, points)
    d_scores = probabilities - np.eye(CLASSES)[labels]
    d_hidden = (d_scores @ weights[2].T) * (1 - hidden**2)
    return [points.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_scores, d_scores.sum(axis=0)]


def share(comm: dlaunch.Communicator, points: Array, labels: Labels) -> tuple[Array, Labels]:
    return points[comm.rank :: comm.size], labels[comm.rank :: comm.size]


def evaluate(comm: dlaunch.Communicator, weights: list[Array], points: Array, labels: Labels) -> str:
    own_points, own_labels = share(comm, points, labels)
    _, probabilities = forward(weights, own_points)
    own_loss = -np.log(probabilities[np.arange(len(own_labels)), own_labels]).sum()
    own_hits = (probabilities.argmax(axis=1) == own_labels).sum()
    loss, accuracy = comm.all_reduce(np.array([own_loss, own_hits])) / len(labels)
    return f"loss {loss:.4f}  accuracy {accuracy:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier on all the job's ranks.")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save", metavar="FILE.npz", help="write the final weights there")
    options = parser.parse_args()

    comm = dlaunch.init()
    data = np.random.default_rng(0)  # the same stream on every rank
    held_out = spirals(data, 2000)
    weights = [comm.broadcast(weight) for weight in initial_weights(np.random.default_rng(1 + comm.rank))]
    velocities = [np.zeros_like(weight) for weight in weights]
    sync = dlaunch.GradientSync(comm, weights)  # the gradients will have the weights' shapes

    values = {"weights": weights, "velocities": velocities, "data": data}
    state = dlaunch.State(values, replicated=values.keys())  # after a restart, this restores them

    for step in state.steps(options.steps):
        gradients = summed_gradients(weights, *share(comm, *spirals(data, BATCH)))
        sync(gradients)
        for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
            velocity *= MOMENTUM
            velocity += gradient / (BATCH / comm.size)  # the mean sum, over the mean share
            weight -= LEARNING_RATE * velocity
        if step == 0 or (step + 1) % 50 == 0:
            score = evaluate(comm, weights, *held_out)
            if comm.rank == 0:
                print(f"step {step + 1:4}  {score}")

    score = evaluate(comm, weights, *held_out)
    if comm.rank == 0:
        print(f"trained on {comm.size} rank{'s' * (comm.size > 1)}: {score}")
        if options.save:
            np.savez(options.save, *weights)


if __name__ == "__main__":
    main()
