"""The DTensors of class sharding. Importing this module imports `torch.distributed.tensor`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from mlkernels.utils.collectives import get_shard_slices


def create_dtensor(local: Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """Return the contiguous DTensor whose dimension `dim`, of length `size`, is sharded."""
    shape = torch.Size([*local.shape[:dim], size, *local.shape[dim + 1 :]])
    stride = tuple(shape[index + 1 :].numel() for index in range(len(shape)))
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=shape, stride=stride)


def get_local_slice(size: int, mesh: DeviceMesh) -> slice:
    """Return this rank's range of a sharded dimension of length `size`."""
    return get_shard_slices(size, mesh.size())[mesh.get_local_rank()]


def create_logits(
    local: Tensor, mesh: DeviceMesh, class_count: int, batch_sizes: Sequence[int]
) -> DTensor:
    """Return the logits [sum(batch_sizes), class_count], for `check_label_counts` to verify."""
    logits: Any = create_dtensor(local, mesh, 1, class_count)
    logits.batch_sizes = list(batch_sizes)
    return logits


def check_logits(logits: object) -> None:
    """Check that `logits` is a DTensor [B, N] that is sharded by class."""
    if not (isinstance(logits, DTensor) and logits.ndim == 2 and logits.placements == (Shard(1),)):
        layout = getattr(logits, "placements", type(logits).__name__)
        raise TypeError(
            "logits must be a DTensor [B, N] with placements (Shard(1),), as a sharded head "
            f"returns it; got {layout}"
        )


def check_label_counts(label_counts: list[int], logits: DTensor) -> None:
    """Check each rank's number of labels. For a transformed tensor only their sum is known."""
    batch_sizes = getattr(logits, "batch_sizes", label_counts)
    if label_counts != batch_sizes or sum(label_counts) != len(logits):
        image_counts = getattr(logits, "batch_sizes", len(logits))
        raise ValueError(
            "each rank must pass the labels of its own images, but the ranks passed "
            f"{label_counts} rows of labels for {image_counts} images"
        )
