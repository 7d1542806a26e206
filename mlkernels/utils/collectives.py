"""The collectives of class sharding, for ranks whose batch sizes differ.

Each operation starts with `validate_on_all_ranks`, so that no rank enters a collective that
another will not reach.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_MAX_SIZE_COUNT = 2


def is_dtensor(value: object) -> bool:
    """Whether `value` is a DTensor, without the time that importing that class takes."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def get_shard_slices(size: int, world_size: int) -> list[slice]:
    """Return each rank's range of a dimension, as `Shard` splits it. The last can be empty."""
    chunk_size = -(-size // world_size)
    bounds = [min(rank * chunk_size, size) for rank in range(world_size + 1)]
    return list(map(slice, bounds, bounds[1:]))


def validate_on_all_ranks(
    operation: str, mesh: Any, validate: Callable[[], tuple[Sequence[int], dict[str, Any]]]
) -> list[list[int]]:
    """Call `validate` on each rank, and raise on all ranks if it raises or differs on any.

    The host waits for the device only if the process group has no CPU backend.

    Args:
        operation: The name of the caller, which must be the same on all ranks.
        mesh: A one-dimensional `DeviceMesh`.
        validate: Returns at most two sizes, which may differ between ranks, and the settings that
            must be equal on all ranks. It must not communicate.

    Returns:
        For each size, its value on every rank.
    """
    error: Exception | None = None
    sizes: Sequence[int] = ()
    try:
        sizes, settings = validate()
        status = f"{operation}({', '.join(f'{key}={value}' for key, value in settings.items())})"
    except Exception as caught:
        error, status = caught, f"{type(caught).__name__}: {caught}"
    group = mesh.get_group()
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else mesh.device_type
    padding = [0] * (_MAX_SIZE_COUNT - len(sizes))
    checksum = zlib.crc32(status.encode()) if error is None else -1
    local = torch.tensor([checksum, *sizes, *padding], device=device)
    gathered = local.new_empty(mesh.size(), len(local))
    dist.all_gather(list(gathered), local, group)
    checksums, *all_sizes = gathered.t().tolist()
    if error is None and len(set(checksums)) == 1:
        return all_sizes[: len(sizes)]

    statuses: list[Any] = [None] * mesh.size()
    dist.all_gather_object(statuses, status, group)
    if error is not None:
        raise error
    if -1 in checksums:
        rank = checksums.index(-1)
        raise RuntimeError(f"{operation} failed on rank {rank} with {statuses[rank]}")
    rank = next(rank for rank, status in enumerate(statuses) if status != statuses[0])
    raise ValueError(
        f"all ranks must make the same call, but rank 0 calls {statuses[0]} and rank {rank} calls "
        f"{statuses[rank]}"
    )


def scatter_columns(
    x: Tensor, column_slices: Sequence[slice], batch_sizes: Sequence[int], mesh: Any
) -> Tensor:
    """Exchange this rank's rows with all columns for all rows with this rank's columns.

    Args:
        x: [batch_sizes[rank], M, ...].
        column_slices: The columns that each rank receives. They may overlap.
        batch_sizes: Each rank's number of rows.
        mesh: A one-dimensional `DeviceMesh`.

    Returns:
        [sum(batch_sizes), this rank's column count, ...], with the rows in rank order.
    """
    blocks = [x[:, columns] for columns in column_slices]
    row_shape = blocks[mesh.get_local_rank()].shape[1:]
    out = x.new_empty(sum(batch_sizes), *row_shape)
    dist.all_to_all_single(
        out.view(-1),
        torch.cat([block.flatten() for block in blocks]),
        [batch_size * row_shape.numel() for batch_size in batch_sizes],
        [block.numel() for block in blocks],
        mesh.get_group(),
    )
    return out


def gather_columns(
    x: Tensor, column_slices: Sequence[slice], batch_sizes: Sequence[int], mesh: Any
) -> Tensor:
    """The adjoint of `scatter_columns`: return this rank's rows, summing shared columns."""
    out = x.new_zeros(batch_sizes[mesh.get_local_rank()], column_slices[-1].stop, *x.shape[2:])
    blocks = [out[:, columns] for columns in column_slices]
    sizes = [block.numel() for block in blocks]
    received = x.new_empty(sum(sizes))
    dist.all_to_all_single(
        received,
        x.contiguous().view(-1),
        sizes,
        [batch_size * x.shape[1:].numel() for batch_size in batch_sizes],
        mesh.get_group(),
    )
    for block, values in zip(blocks, received.split(sizes), strict=True):
        block += values.view_as(block)
    return out


def gather_rows(x: Tensor, batch_sizes: Sequence[int], mesh: Any) -> Tensor:
    """Concatenate every rank's `x` [batch_sizes[rank], ...], without a gradient."""
    return scatter_columns(x[:, None], [slice(0, 1)] * mesh.size(), batch_sizes, mesh)[:, 0]
