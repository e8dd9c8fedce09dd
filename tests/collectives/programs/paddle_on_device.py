"""Paddle's tensors on a device: on a stream of the script's own, and in a State through a restart."""

import os

import numpy as np
import paddle
from harness import refused

import dlaunch

comm = dlaunch.init()
with paddle.device.stream_guard(paddle.device.Stream()):
    assert comm.all_reduce(paddle.ones([1])).item() == comm.size
with refused("_pinned", "in host memory"):
    comm.all_reduce(paddle.ones([1]).pin_memory())

paddle.seed(0)
model = paddle.nn.Linear(3, 2)
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
strided, pinned = paddle.zeros([3, 2]).T, paddle.ones([2]).pin_memory()
state = dlaunch.State({"model": model, "optimizer": optimizer, "strided": strided, "pinned": pinned}, every=1)
first, sync = state.step, None
for step in state.steps(3):
    model(paddle.full([4, 3], comm.rank + 1.0)).square().mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    (sync := sync or dlaunch.GradientSync(comm, gradients))(gradients)
    optimizer.step(), optimizer.clear_grad()
    paddle.assign(strided + 1, strided)
    if step == 0:
        state["late"] = paddle.full([2], 7, "bfloat16")
    if (step, first, comm.rank) == (2, 0, 1):
        os._exit(9)

assert first == 2 and np.all(strided.numpy() == 3) and state["late"].astype("float32").tolist() == [7, 7]
assert len({weights.tobytes() for weights in comm.all_gather_object(model.weight.numpy())}) == 1
print("resumed on", *{str(tensor.place) for tensor in (model.weight, strided, state["late"])})
