"""As own_checkpoint.py, with Paddle."""

import os
import sys

import paddle

paddle.seed(0)
model, first = paddle.nn.Linear(4, 1), 0
optimizer = getattr(paddle.optimizer, sys.argv[1])(parameters=model.parameters())
if os.path.exists("checkpoint"):
    model.set_state_dict(paddle.load("checkpoint"))
    first = 10
for step in range(first, 20):
    if step == {"0": 7, "1": 13}.get(os.environ["TORCHELASTIC_RESTART_COUNT"]):
        os._exit(1)
    if step == 10:
        paddle.save(model.state_dict(), "checkpoint")
    model(paddle.ones([4])).sum().backward()
    optimizer.step()
