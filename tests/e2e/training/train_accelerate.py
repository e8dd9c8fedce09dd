"""A training loop under Accelerate, with no configuration."""

import json

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

accelerator = Accelerator()
set_seed(0)
network = torch.nn.Linear(4, 1)
before, seen = network.weight.flatten().tolist(), []
model, optimizer, loader = accelerator.prepare(
    network,
    torch.optim.SGD(network.parameters(), lr=0.1),
    DataLoader(torch.arange(48.0).reshape(12, 4) / 48, batch_size=2),
)
for x in tqdm(loader, disable=not accelerator.is_main_process):
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)))
    optimizer.step()
    seen += x[:, 0].tolist()

after = network.weight.flatten().tolist()
result = {"rank": accelerator.process_index, "world": accelerator.num_processes}
print(json.dumps({**result, "seen": seen, "before": before, "after": after}))
accelerator.end_training()
