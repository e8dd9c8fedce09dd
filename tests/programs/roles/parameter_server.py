"""Steps through Paddle 2's parameter server, and prints how the launcher has placed this process."""

import os

import numpy as np
import paddle
from paddle.distributed import fleet

paddle.enable_static()
fleet.init()
x, y = paddle.static.data("x", [None, 4], "float32"), paddle.static.data("y", [None, 1], "float32")
# Each trainer begins with weights of its own. The first one's reach the others only through the servers.
own = paddle.ParamAttr("w", paddle.nn.initializer.Constant(7 + 10 * int(os.getenv("PADDLE_TRAINER_ID", "5"))))
loss = paddle.mean((paddle.static.nn.fc(x, 1, weight_attr=own) - y) ** 2)
strategy = fleet.DistributedStrategy()
strategy.a_sync = True
fleet.distributed_optimizer(paddle.optimizer.SGD(0.05), strategy).minimize(loss)
counts = f"of {fleet.server_num()} servers and {fleet.worker_num()} trainers"
if fleet.is_server():
    fleet.init_server()
    os.write(1, f"result: server {fleet.server_index()} {counts}\n".encode())
    fleet.run_server()
else:
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    weights = np.array(paddle.static.global_scope().find_var("w").get_tensor()).mean()
    for batch in np.ones((10, 8, 4), "float32"):
        executor.run(feed={"x": batch, "y": batch.sum(1, keepdims=True)}, fetch_list=[loss])
    os.write(1, f"result: trainer {fleet.worker_index()} {counts} began with {weights}\n".encode())
    fleet.stop_worker()
