"""A training loop under DeepSpeed's ZeRO, whose third stage shards the parameters too."""

import json

import deepspeed
import torch

# It would compile this one on first use, for a minute. Only inference needs it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

torch.manual_seed(0)
network = torch.nn.Linear(4, 1)
before, seen = network.weight.flatten().tolist(), []
engine, _, loader, _ = deepspeed.initialize(
    model=network,
    optimizer=torch.optim.AdamW([{"params": [each]} for each in network.parameters()], lr=0.1),
    training_data=torch.utils.data.TensorDataset(torch.arange(48.0).reshape(12, 4) / 48),
    config={
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100, "stage3_param_persistence_threshold": 0},
    },
)
for (x,) in loader:
    engine.backward(torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True)))
    engine.step()
    seen += x[:, 0].tolist()

shard = network.weight.ds_tensor.numel()
with deepspeed.zero.GatheredParameters(network.weight):
    after = network.weight.flatten().tolist()
result = {"rank": engine.global_rank, "world": engine.world_size, "shard": shard}
print(json.dumps({**result, "seen": seen, "before": before, "after": after}))
