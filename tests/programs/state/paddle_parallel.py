"""Paddle's DataParallel, with dropout, batch norm and a scheduler."""

import paddle
from outcome import RANK, digest, maybe_die, report
from paddle import nn

import dlaunch

paddle.distributed.init_parallel_env()
paddle.seed(0)
data = paddle.randn([50, 5])
model = paddle.DataParallel(
    nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1D(7), nn.Dropout(0.2), nn.Linear(7, 1))
)
scheduler = paddle.optimizer.lr.StepDecay(0.1, step_size=2)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
strided = paddle.zeros([3, 2]).T
paddle.seed(1 + RANK)

state = dlaunch.State(
    {"model": model, "optimizer": optimizer, "scheduler": scheduler, "strided": strided}, every=1
)
first = state.step
for step, batch in zip(state.steps(6), state.batches(50, 12), strict=False):
    model(data[batch]).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    scheduler.step()
    if step == 0:
        paddle.assign(paddle.rand([2, 3]), strided)
        state["half"] = paddle.rand([3]).astype("bfloat16")
    maybe_die(step)
tensors = (*model.state_dict().values(), strided, state["half"])
device = str(state["half"].place).removeprefix("Place(").rstrip(")")
report(first=first, device=device, result=digest(tensor.numpy() for tensor in tensors))
