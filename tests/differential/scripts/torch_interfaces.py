"""What a script can ask of a CPU back end beyond the plain collectives. argv names the back end."""

import copy
import sys
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import checkpoint, monitored_barrier
from torch.distributed import distributed_c10d as c10d
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

backend = sys.argv[1]
if backend == "dlaunch":
    import dlaunch.torch  # noqa: F401

OP, CPU, SHORT = dist.ReduceOp, torch.device("cpu"), timedelta(seconds=0.3)
warnings.simplefilter("ignore", FutureWarning)
dist.init_process_group(backend)
world, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
after, before = (rank + 1) % size, (rank - 1) % size


def new(*shape, dtype=torch.float32, seed=0):
    return torch.randint(1, 99, shape, generator=torch.Generator().manual_seed(9 * seed + rank)).to(dtype)


def fails(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except (RuntimeError, ValueError):
        return True
    return False


def gradients(model, inputs, prepare=lambda ddp: ddp):
    ddp = prepare(DistributedDataParallel(copy.deepcopy(model)))
    for _ in range(3):
        ddp.zero_grad()
        ddp(inputs).sum().backward()
    return [parameter.grad.to_dense() for parameter in ddp.parameters()]


def show_bitwise():
    for op in (OP.BAND, OP.BOR, OP.BXOR):
        for dtype in (torch.int64, torch.uint8):
            dist.all_reduce(x := new(3, 2, dtype=dtype).t().contiguous(), op)
            dist.reduce(y := new(3, dtype=dtype), 1, op)
            dist.reduce_scatter_tensor(z := new(2, dtype=dtype), new(2 * size, dtype=dtype), op)
            yield x, y if rank == 1 else None, z
        dist.all_reduce(x := new(700_000, dtype=torch.int32), op)
        yield x.sum(), fails(dist.all_reduce, torch.ones(1), op, dist.new_group())


def show_sparse():
    for x in (new(4, 3).mul(new(4, 3, seed=1) > 50).to_sparse(), new(3, 2).mul(rank).to_sparse(1)):
        dist.all_reduce(x)
        yield x.is_sparse, x.to_dense()
    yield fails(dist.all_reduce, x, OP.MAX)
    torch.manual_seed(0)
    yield gradients(torch.nn.Embedding(4, 2, sparse=True), torch.tensor([rank, 3, 3]))


def show_coalesced():
    dist.all_reduce_coalesced(xs := [new(2), new(3, seed=1)], OP.MAX)
    dist.all_gather_coalesced(ys := [[new(2), new(1, 3)] for _ in range(size)], [new(2), new(1, 3)])
    yield xs, ys
    for async_ops in (False, True):
        for call, pairs in (
            (dist.all_reduce, [(new(n),) for n in (1, 2)]),
            (dist.all_gather_into_tensor, [(new(n * size), new(n, seed=1)) for n in (1, 2)]),
            (dist.reduce_scatter_tensor, [(new(n), new(n * size, seed=1)) for n in (1, 2)]),
        ):
            with c10d._coalescing_manager(async_ops=async_ops) as manager:
                for pair in pairs:
                    call(*pair)
            manager.wait()
            yield pairs
    yield fails(world._start_coalescing, CPU)


def show_messages_with_any_tag():
    tags = [0, 2**15, 2**28 - 3, 2**29 - 3, 2**29, 2**30 + 1, 2**31 - 1, 2**31 - 1]
    inputs = [new(50_000 if index % 2 else 1, seed=index) for index in range(len(tags))]
    outputs = [torch.empty_like(x) for x in inputs]
    batch = [dist.P2POp(dist.isend, x, after, tag=tag) for x, tag in zip(inputs, tags, strict=True)]
    batch += [dist.P2POp(dist.irecv, outputs[n], before, tag=tags[n]) for n in (6, 5, 4, 7, 3, 2, 1, 0)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    yield [x.sum() for x in outputs]
    work = dist.isend(new(2), after, tag=2**31 - 2)
    yield dist.recv(x := new(2), tag=2**31 - 2), x, work.wait(), fails(dist.isend, x, after, tag=-1)


def functional_calls(x):
    y = functional.all_reduce(x, "sum", world) + 1
    gathered = functional.all_gather_tensor(y, 0, world)
    dist.all_reduce(y, OP.MAX, world)
    return [
        y * world.size(),
        functional.reduce_scatter_tensor(gathered, "sum", 0, world) + 0,
        functional.all_to_all_single(gathered * (rank + 1), None, None, world) + 0,
        functional.broadcast(x, 1, world) + 0,
        *(each + 0 for each in functional.all_reduce_coalesced([x, y], "min", world)),
    ]


def show_functional_and_compiled():
    yield functional_calls(new(2))
    yield torch.compile(functional_calls, backend="aot_eager", fullgraph=True)(new(2))
    ops = torch.ops._c10d_functional
    yield ops.wait_tensor(ops.all_gather_into_tensor_out(new(2), size, world.group_name, out=new(2 * size)))
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := new(9), async_op=True)
        yield ops.wait_tensor(x).clone()

    @torch.compile(backend="eager")
    def with_a_handle(x):
        dist.all_reduce(y := x + 1, async_op=True).wait()
        return y * 2

    yield with_a_handle(new(2))


def show_ddp():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    yield gradients(model, 6 * new(2), lambda ddp: torch.compile(ddp, backend="eager"))
    for hook in (dist.BuiltinCommHookType.FP16_COMPRESS, dist.BuiltinCommHookType.ALLREDUCE):
        yield gradients(
            model, 6 * new(2), lambda ddp, hook=hook: ddp._register_builtin_comm_hook(hook) or ddp
        )


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen += [str(operator)] * (operator.namespace == "c10d")
        return operator(*args, **kwargs or {})


def show_the_dispatcher():
    def several():
        return [new(2, seed=peer) for peer in range(size)]

    with Operators() as mode:
        dist.all_reduce(a := new(2), OP.MIN, async_op=True).wait()
        dist.broadcast(b := new(2), 1)
        dist.reduce(c := new(2), 1)
        dist.all_gather(d := several(), new(2))
        dist.all_gather_into_tensor(e := new(size), new(1))
        dist.reduce_scatter(f := new(2), several())
        dist.reduce_scatter_tensor(g := new(1), new(size))
        dist.gather(new(2), h := several() if rank == 1 else None, 1)
        dist.scatter(i := new(2), several() if rank == 1 else None, 1)
        dist.all_to_all_single(j := new(size), new(size))
        dist.barrier()
        work = dist.isend(new(2), after)
        yield dist.recv(k := new(2)), work.wait()
    yield mode.seen, a, b, c if rank == 1 else None, d, e, f, g, h, i, j, k
    dist.all_reduce(pending := functional.all_reduce(new(2), "sum", world))
    dist.all_reduce(torch.ones(1, device="meta"))
    yield (
        pending + 0,
        functional.wait_tensor(functional.all_reduce(TwoTensor(new(1), new(1)), "sum", world)).a,
    )
    _, work = torch.ops.c10d.broadcast_([x := new(2)], world.boxed(), 1, 0)
    yield dist.Work.unbox(work).wait(), x
    make_fx(lambda x: dist.all_reduce(x))(new(2))(x := new(2, seed=1))
    dist.barrier()  # the graph does not wait for gloo
    yield x


def show_the_profiler():
    with torch.profiler.profile() as profile:
        dist.all_reduce(new(1))
        dist.broadcast(new(1), 0, async_op=True).wait()
        dist.barrier()
    names = {event.name.replace(backend, "BACKEND") for event in profile.events()}
    yield sorted(name for name in names if name.startswith(("c10d", "BACKEND")))


def show_the_group_and_its_handles():
    own = world._get_backend(CPU)
    yield CPU in world._device_types, own.name() == backend, own.rank(), own.size(), own.supports_coalescing
    yield own.options._timeout, world._has_hooks(), world.use_pg_for_symm_mem_rendezvous, world.group_desc
    calls = world._get_sequence_number_for_group()
    work = own.allreduce([x := new(2)])
    yield work.wait(), work.is_completed(), work.result(), x, work.get_future().wait()
    yield world._get_sequence_number_for_group() - calls, work._get_op_type(), fails(work._get_duration)
    world.get_group_store().set(f"from {rank}", str(rank))
    yield world.get_group_store().get(f"from {after}")
    parts = [[0], list(range(1, size))]
    if backend == "gloo":  # whose own split hangs now and then
        part, _ = dist.new_subgroups_by_enumeration(parts)
    else:
        part = world.split_group(parts[bool(rank)], group_name=f"part {bool(rank)}")
        assert part.group_name == f"part {bool(rank)}"
    yield part.rank(), part.size(), part.allreduce(x := new(2)).wait(), x


def show_async_save():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], 0)
        checkpoint.async_save({f"w{rank}": new(2)}, checkpoint_id=folder[0]).result()
        checkpoint.load(state := {f"w{after}": torch.zeros(2)}, checkpoint_id=folder[0])
        dist.barrier()
    yield list(state.values())


def show_monitored_barrier():
    yield monitored_barrier(), dist.monitored_barrier(timeout=60.0, wait_all_ranks=True)
    for wait_all_ranks in (False, True):
        group = dist.new_group()
        if rank == 0:
            try:
                monitored_barrier(group, SHORT, wait_all_ranks)
            except RuntimeError as error:
                yield str(error).splitlines()[0]
        dist.barrier()


def show_timeouts_can_be_caught():
    for wait in (lambda work: work.wait(), lambda work: work.get_future().wait(), None):
        group, x = dist.new_group(), new(2)
        c10d._set_pg_timeout(SHORT, group)
        if rank and wait:
            yield fails(wait, dist.all_reduce(x, group=group, async_op=True))
        elif rank:
            yield fails(dist.all_reduce, x, group=group)
        dist.barrier()
        yield fails(dist.all_reduce, x, group=group)
        dist.destroy_process_group(group)
    dist.all_reduce(x := new(2), group=dist.new_group())
    yield x


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


for name, show in list(globals().items()):
    if name.startswith("show_") and (name[5:] in sys.argv or len(sys.argv) == 2):
        for index, value in enumerate(show()):
            sys.stdout.write(f"result: {name[5:]} {index} on {rank}: {plain(value)}\n")
            sys.stdout.flush()
dist.barrier()
dist.destroy_process_group()
