"""JAX, with the batch sharded over the processes and the weights replicated."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize()


@jax.jit
def step(weights, x):
    return weights - 0.1 * jax.grad(lambda w: jnp.mean((x @ w - x.sum(1)) ** 2))(weights)


mesh = Mesh(np.array(jax.devices()), ("batch",))
own = np.random.default_rng(jax.process_index()).random((8, 4), np.float32)
x = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("batch")), own)
before = np.zeros(4, np.float32)
weights = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), before)
for _ in range(3):
    weights = step(weights, x)

after = weights.addressable_data(0).tolist()
result = {"rank": jax.process_index(), "world": jax.process_count()}
print(json.dumps({**result, "seen": own[:, 0].tolist(), "before": before.tolist(), "after": after}))
