"""A plain DDP job without an end. Rank 1's DataLoader worker is slow, and rank 0 logs now and then."""

import time

import torch
import torch.distributed as dist


def decode(index):
    time.sleep(0.1 if RANK == 1 else 0.005)
    return torch.ones(4)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return decode(index)


dist.init_process_group("gloo")
RANK = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in enumerate(torch.utils.data.DataLoader(Images(), num_workers=1)):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
    if RANK == 0 and step % 10 == 0:
        time.sleep(0.1)
