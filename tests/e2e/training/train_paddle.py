"""Paddle's DataParallel."""

import json

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
paddle.seed(1 + dist.get_rank())
network = paddle.nn.Linear(4, 1)
model = paddle.DataParallel(network)
before = network.weight.flatten().tolist()

x = paddle.rand([8, 4])
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for _ in range(3):
    paddle.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.clear_grad()

after = network.weight.flatten().tolist()
result = {"rank": dist.get_rank(), "world": dist.get_world_size()}
print(json.dumps({**result, "seen": x[:, 0].tolist(), "before": before, "after": after}))
