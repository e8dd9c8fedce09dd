"""Each loop makes 12 steps."""

import copy
import pickle

import torch
import torch._dynamo.testing
import torch.distributed as dist
from counting import each_in_a_child
from torch.distributed.optim import ZeroRedundancyOptimizer

STEPS = range(12)


def made(kind=torch.optim.SGD):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
    return model, kind(model.parameters(), lr=0.01)


def loss_of(model):
    return model(torch.ones(2, 4)).square().sum()


def alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def accumulating():
    model, optimizer = made()
    for _ in STEPS:
        for _ in range(4):
            loss_of(model).backward()
        optimizer.step()


def two_optimizers():
    pairs = made(), made(torch.optim.Adam)
    for _ in STEPS:
        for model, optimizer in pairs:
            loss_of(model).backward()
            optimizer.step()


def one_of_them_seldom():
    (_, seldom), (_, always) = made(), made()
    for step in STEPS:
        if step % 3 == 1:
            seldom.step()
        always.step()


def one_after_another():
    (_, first), (_, second) = made(), made()
    for step in STEPS:
        (first if step < 5 else second).step()


def a_new_one_each_step():
    model, _ = made()
    for _ in STEPS:
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.step()


def one_for_each_parameter():
    model, _ = made()
    optimizers = {each: torch.optim.SGD([each]) for each in model.parameters()}
    for each in model.parameters():
        each.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    for _ in STEPS:
        loss_of(model).backward()


def subclass_with_a_schedule():
    class Logged(torch.optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    made(torch.optim.AdamW)  # now the base class calls the hooks too
    model, optimizer = made(Logged)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in STEPS:
        loss_of(model).backward()
        optimizer.step()
        schedule.step()


def closure():
    model, optimizer = made(torch.optim.LBFGS)
    for _ in STEPS:
        optimizer.step(lambda: (loss := loss_of(model), loss.backward(retain_graph=True))[0])


def zero_with_skipped_steps():
    alone()
    model, _ = made()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    scaler = torch.amp.GradScaler("cpu")
    for step in STEPS:
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (float("inf") if step in (0, 1, 7) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**13


def copied_and_pickled():
    model, optimizer = made(torch.optim.Adam)
    for _ in STEPS:
        loss_of(model).backward()
        optimizer.step()
    assert b"dlaunch" not in pickle.dumps(optimizer)
    assert vars(copy.deepcopy(optimizer)).keys() == vars(pickle.loads(pickle.dumps(optimizer))).keys()


def profiled():
    def events_of(model, optimizer):
        with torch.profiler.profile() as profile:
            for _ in range(6):
                loss_of(model).backward()
                optimizer.step()
        return [event.name for event in profile.events()]

    assert events_of(*made(torch.optim.Adam)) == events_of(*made(torch.optim.Adam))


def compiled():
    """Prints what must be the same without dlaunch."""
    torch.manual_seed(0)
    model, optimizer = made(torch.optim.Adam)
    compiler, scaler = torch._dynamo.testing.CompileCounter(), torch.amp.GradScaler("cpu", init_scale=4)

    @torch.compile(backend=compiler)
    def train():
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in STEPS:
        train()
    print("compiled", compiler.frame_count, "frames,", compiler.op_count, "ops, to", loss_of(model).item())


def whole_graph_with_an_optimizer():
    """torch's own optimizers break the graph. Others need not."""

    class Shrinking(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.9)

    _, optimizer = made(Shrinking)
    step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in STEPS:
            step()


def whole_graph_with_a_collective():
    alone()
    model, optimizer = made()

    @torch.compile(backend="eager", fullgraph=True)
    def forward():
        dist.all_reduce(total := torch.ones(1))
        return loss_of(model) / total / dist.get_world_size()

    for _ in STEPS:
        forward().backward()
        optimizer.step()


def replayed():
    """With a stand-in for a CUDA graph."""

    class Graph:
        is_capturing = False

        def capture_end(self):
            Graph.is_capturing = False

        def replay(self):
            pass

    _, optimizer = made()
    optimizer.step()
    torch.cuda.CUDAGraph, torch.cuda.is_initialized = Graph, lambda: True
    torch.cuda.is_current_stream_capturing = lambda: Graph.is_capturing
    training, other, Graph.is_capturing = Graph(), Graph(), True
    optimizer.step()
    training.capture_end()
    other.capture_end()
    for _ in STEPS[1:]:
        training.replay()
        other.replay()


LOOPS = [
    *(accumulating, two_optimizers, one_of_them_seldom, one_after_another, a_new_one_each_step),
    *(one_for_each_parameter, subclass_with_a_schedule, closure, zero_with_skipped_steps),
    *(copied_and_pickled, profiled, compiled, whole_graph_with_an_optimizer),
    *(whole_graph_with_a_collective, replayed),
]
each_in_a_child(LOOPS)
