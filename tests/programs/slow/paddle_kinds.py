"""For split.py: Paddle's ways to wait."""

import paddle
import paddle.distributed as dist

dist.init_parallel_env()
x = paddle.ones([2, 4])


def kinds(lag):
    class Lagging(paddle.io.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            lag(), lag()  # it reads ahead, on a thread
            return x.numpy()

    model = paddle.DataParallel(paddle.nn.Linear(4, 4))
    yield "all_reduce", lambda: (lag(), dist.all_reduce(x))
    yield "DataParallel", lambda: (lag(), model(x).sum().backward())
    batches = iter(paddle.io.DataLoader(Lagging()))
    yield "loader", lambda: (next(batches), dist.barrier())


def observe():
    paddle.seed(0)
    model = paddle.DataParallel(paddle.nn.Linear(4, 4))
    model(paddle.rand([2, 4])).sum().backward()
    return model.parameters()[0].grad.tolist()
