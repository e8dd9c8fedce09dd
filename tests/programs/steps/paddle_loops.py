"""Each loop makes 12 steps."""

import pickle

import paddle
from counting import each_in_a_child

STEPS = range(12)


def made(kind):
    model = paddle.nn.Linear(4, 1)
    return lambda: model(paddle.ones([2, 4])).sum(), kind(0.01, parameters=model.parameters())


def two_optimizers():
    pairs = made(paddle.optimizer.Momentum), made(paddle.optimizer.AdamW)
    for _ in STEPS:
        for loss, optimizer in pairs:
            loss().backward()
            optimizer.step()
            optimizer.clear_grad()
    assert b"dlaunch" not in pickle.dumps(pairs[0][1].step.__func__)


def minimize():
    loss, optimizer = made(paddle.optimizer.Adam)
    for _ in STEPS:
        (value := loss()).backward()
        optimizer.minimize(value)


def scaled():
    loss, optimizer = made(paddle.optimizer.SGD)
    scaler = paddle.amp.GradScaler()
    for _ in STEPS:
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()


def static_model():
    model = paddle.jit.to_static(paddle.nn.Linear(4, 1), full_graph=True)
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for _ in STEPS:
        model(paddle.ones([2, 4])).sum().backward()
        optimizer.step()


each_in_a_child([two_optimizers, minimize, scaled, static_model])
