"""torch's collectives on an engine. Arguments are already checked; results go into the given tensors."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

import torch

from dlaunch.collectives.arrays.buffer import DTYPES, Buffer, DType
from dlaunch.collectives.arrays.torch_tensors import LIBRARY
from dlaunch.collectives.engines.engine import Engine
from dlaunch.collectives.errors import UsageError
from dlaunch.torch.tensors import deliver, source, source_apart

_TOTAL = struct.Struct("Q")


def barrier(engine: Engine) -> None:
    engine.barrier()


def all_reduce(engine: Engine, tensor: torch.Tensor, dtype: DType, op: str) -> None:
    buffer = source(tensor, dtype)
    engine.all_reduce(buffer, buffer, op)
    deliver(buffer, tensor)


def all_reduce_sparse(engine: Engine, tensor: torch.Tensor) -> None:
    """Each rank sums all ranks' entries, in the same order."""
    own, counts = tensor.detach().coalesce(), torch.empty(engine.size, dtype=torch.int64, device="cpu")
    all_gather(engine, counts.new_tensor([own._nnz()]), counts)

    def gathered(entries: torch.Tensor) -> torch.Tensor:
        whole = entries.new_empty(int(counts.sum()), *entries.shape[1:])
        sizes = [piece.nbytes for piece in whole.split(counts.tolist())]
        engine.all_gather(source(entries), source(whole), sizes)
        return whole

    indices, values = gathered(own.indices().t()).t(), gathered(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, device="cpu", check_invariants=False)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.coalesce())


def reduce(engine: Engine, tensor: torch.Tensor, dtype: DType, op: str, root: int) -> None:
    buffer = source(tensor, dtype)
    engine.reduce(buffer, buffer if engine.rank == root else None, op, root)
    if engine.rank == root:
        deliver(buffer, tensor)


def broadcast(engine: Engine, tensor: torch.Tensor, root: int) -> None:
    buffer = source(tensor)
    engine.broadcast(buffer if engine.rank == root else None, buffer, root)
    if engine.rank != root:
        deliver(buffer, tensor)


def all_gather(engine: Engine, tensor: torch.Tensor, output: torch.Tensor) -> None:
    whole = source(output)
    engine.all_gather(source_apart(tensor, [whole]), whole, [tensor.nbytes] * engine.size)
    deliver(whole, output)


def all_gather_list(engine: Engine, tensor: torch.Tensor, outputs: Sequence[torch.Tensor]) -> None:
    lengths = [output.numel() for output in outputs]
    whole = torch.empty(sum(lengths), dtype=tensor.dtype, device="cpu")
    engine.all_gather(source(tensor), source(whole), [output.nbytes for output in outputs])
    for piece, output in zip(whole.split(lengths), outputs, strict=True):
        LIBRARY.copy(piece.view(output.shape), output.detach())


def reduce_scatter(
    engine: Engine,
    tensor: torch.Tensor,
    dtype: DType,
    op: str,
    output: torch.Tensor,
    counts: Sequence[int],
) -> None:
    piece = source(output, dtype)
    engine.reduce_scatter(source_apart(tensor, [piece], dtype), piece, op, counts)
    deliver(piece, output)


def reduce_scatter_list(
    engine: Engine, tensors: Sequence[torch.Tensor], dtype: DType, op: str, output: torch.Tensor
) -> None:
    whole = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    reduce_scatter(engine, whole, dtype, op, output, [tensor.numel() for tensor in tensors])


def exchange(engine: Engine, inputs: Mapping[int, torch.Tensor], outputs: Mapping[int, torch.Tensor]) -> None:
    """Gather, scatter and all-to-all. The keys are peers."""
    _check_pairs(engine, inputs, outputs)
    recvs = {peer: source(output) for peer, output in outputs.items()}
    written = list(recvs.values())
    storages = {output.untyped_storage().data_ptr() for output in outputs.values()}
    sends = {
        peer: source_apart(tensor, written if tensor.untyped_storage().data_ptr() in storages else [])
        for peer, tensor in inputs.items()
    }
    engine.exchange(sends, recvs)
    for peer, output in outputs.items():
        deliver(recvs[peer], output)


def _check_pairs(
    engine: Engine, inputs: Mapping[int, torch.Tensor], outputs: Mapping[int, torch.Tensor]
) -> None:
    """MPI takes a short message without a word. Summed, the hashes of a transfer's two ends cancel."""

    def mark(sender: int, receiver: int, tensor: torch.Tensor) -> int:
        # Cubed, since a tuple's hash is so nearly linear that two errors could cancel too.
        return hash((sender, receiver, tensor.numel(), tensor.element_size())) ** 3 >> 64

    sent = sum(mark(engine.rank, peer, tensor) for peer, tensor in inputs.items())
    expected = sum(mark(peer, engine.rank, tensor) for peer, tensor in outputs.items())
    total = bytearray(_TOTAL.pack((sent - expected) % 2**64))
    buffer = Buffer(Buffer.over(total).address, 1, DTYPES["uint64"], total)
    engine.all_reduce(buffer, buffer, "sum")
    if any(total):
        raise UsageError(
            "the ranks disagree: a tensor that one sends differs in size from the one that is to "
            f"receive it. By peer, rank {engine.rank} sends {_sizes(inputs)} and expects {_sizes(outputs)}"
        )


def _sizes(tensors: Mapping[int, torch.Tensor]) -> str:
    return f"{ ({peer: tensor.nbytes for peer, tensor in tensors.items()}) } bytes"
