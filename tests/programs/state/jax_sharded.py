"""JAX: a replicated array, a sharded one, a key, and named tuples as an optimizer's state has them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from outcome import digest, maybe_die, report

import dlaunch


class Momentum(NamedTuple):
    count: Any
    velocity: Any


@jax.jit
def update(weights, momentum, key, x):
    key, noise = jax.random.split(key)
    gradient = jax.grad(lambda w: jnp.mean((x @ w - jax.random.normal(noise)) ** 2))(weights)
    velocity = jax.lax.with_sharding_constraint(0.9 * momentum.velocity + gradient, rows)
    weights = jax.lax.with_sharding_constraint(weights - 0.1 * velocity, copies)
    return weights, Momentum(momentum.count + 1, velocity), key


def whole():
    arrays = [state["weights"], *state["momentum"], jax.random.key_data(state["key"]), state["half"]]
    return digest(
        np.asarray(a) if a.is_fully_addressable else process_allgather(a, tiled=True) for a in arrays
    )


jax.distributed.initialize()
mesh = Mesh(np.array(jax.devices()), ("batch",))
rows, copies = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())
data = np.random.default_rng(0).random((50, 4), np.float32)

values = {
    "weights": jnp.zeros(4),
    "momentum": Momentum(jnp.asarray(0), jnp.zeros(4)),
    "key": jax.random.key(0),
    "half": jnp.zeros(3, jnp.bfloat16),
}
state = dlaunch.State(values, replicated=["half"], every=1)
first = state.step
for step, batch in zip(state.steps(6), state.batches(50, 12), strict=False):
    x = jax.make_array_from_process_local_data(rows, data[batch])
    state["weights"], state["momentum"], state["key"] = update(
        state["weights"], state["momentum"], state["key"], x
    )
    state["half"] += 0.3
    jax.block_until_ready(state["weights"])
    maybe_die(step)
report(first=first, result=[whole(), state["momentum"].count.weak_type])
