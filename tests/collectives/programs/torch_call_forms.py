"""Calls each overload that torch's bindings list, by position and by keyword, on two groups."""

import re
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import refused
from torch._C import _distributed_c10d as c10d

UNSUPPORTED = {"allgather_coalesced", "_end_coalescing"}
MESSAGES = {"send", "recv", "recv_anysource"}


def overloads():
    """Of every method that returns a handle: its name, and each parameter's type and if it is optional."""
    for method in sorted(set(dir(dist.ProcessGroup)) - UNSUPPORTED - MESSAGES):
        text = getattr(dist.ProcessGroup, method).__doc__ or ""
        for listed in re.findall(r"\(self: [\w.]+(.*)\) -> \S*Work\b", text):
            parts = re.split(r", (\w+): ", listed)[1:]
            yield (
                method,
                {name: (kind, " = " in kind) for name, kind in zip(parts[::2], parts[1::2], strict=True)},
            )


def argument(method, name, kind, rank, size):
    root = size - 1
    if name == "opts":
        options = getattr(c10d, re.search(r"\w+Options", kind)[0])()
        for field, value in (("rootRank", root), ("reduceOp", dist.ReduceOp.MAX)):
            if hasattr(options, field):
                setattr(options, field, value)
        return options
    if "Tensor" not in kind:
        return {"root": root, "op": dist.ReduceOp.PRODUCT, "timeout": timedelta(seconds=60)}.get(
            name, (2,) * size
        )
    is_output = name.startswith("output")
    # The side that has a piece for each rank.
    whole = "gather" in method if is_output else "scatter" in method
    whole |= bool(re.match("all_?to_?all", method))
    flat = bool(re.search("single|base|tensor_coalesced", method))
    depth = kind.count("Sequence")
    if whole and method in ("gather", "scatter") and rank != root:
        return []

    def new(seed):
        return torch.arange(2.0 * (size if whole and flat else 1)) + 10 * seed + rank + 2 - 50 * is_output

    if depth == 0:
        return new(0)
    pieces = [new(seed) for seed in range(2 if "coalesced" in method else size if whole else 1)]
    return [pieces] if depth == 2 else pieces


def outcome(group, method, parameters, count, by_position):
    """The tensors after a call with the first `count` parameters."""
    rank, size = group.rank(), group.size()
    names = list(parameters)[:count]
    values = [argument(method, name, parameters[name][0], rank, size) for name in names]
    keywords = dict(zip(names[by_position:], values[by_position:], strict=True))
    assert getattr(group, method)(*values[:by_position], **keywords).wait()
    if method == "reduce" and rank != (size - 1 if len(names) > 1 else 0):
        return []  # gloo leaves partial results there
    return [value for name, value in zip(names, values, strict=True) if "Tensor" in parameters[name][0]]


def compare(ours, gloo):
    forms = list(overloads())
    assert len(forms) >= 28, forms
    for method, parameters in forms:
        least = sum(not optional for _, optional in parameters.values())
        if method in ("gather", "scatter") and "opts" in parameters:
            least = len(parameters)  # the arguments above are for a root that is not the default
        for count in range(least, len(parameters) + 1):
            for by_position in {0, count // 2, count}:
                form = method, parameters, count, by_position
                expected = outcome(gloo, *form)
                torch.testing.assert_close(outcome(ours, *form), expected, rtol=0, atol=0, msg=str(form))
    rank, size = ours.rank(), ours.size()
    for group in (ours, gloo):
        sent = group.send(tensors=[torch.tensor([rank])], dstRank=(rank + 1) % size, tag=3)
        group.recv(tensors=[x := torch.tensor([-1])], srcRank=(rank - 1) % size, tag=3).wait()
        assert sent.wait() and x.item() == (rank - 1) % size
    for wrong in ((x,), (x, dist.ReduceOp.MAX, 0), ([x], c10d.AllreduceOptions())):
        with refused("reduce takes ([tensors], opts) or (tensor, root, op, timeout)"):
            ours.reduce(*wrong)
    if rank == 0:
        late = ours.allreduce(x := torch.ones(1), timeout=timedelta(seconds=0.05))
        with refused("timed out after 0.05 s"):
            late.wait()
    dist.barrier(gloo)
    if rank:
        late = ours.allreduce(x := torch.ones(1))
    assert late.wait(timedelta(seconds=60)) and x.item() == size
