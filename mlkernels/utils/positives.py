"""Sparse labels: the class indices of each sample's positives."""

import reprlib
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

type Positives = Tensor | Iterable[Collection[int] | Tensor]

_INDEX_DTYPES = (torch.int16, torch.int32, torch.int64)


def pad_positives(positives: Positives, device: torch.device | str = "cpu") -> Tensor:
    """Convert one collection of class indices per sample to int64 [B, K], padded with -1.

    A tensor is returned unchanged. The range of the indices is not checked.

    Args:
        positives: A tensor, or a list, tuple, set, array or tensor of indices for each sample.
        device: The device of a newly created tensor.
    """
    if isinstance(positives, Tensor):
        return positives
    try:
        rows: list[Any] = [row.tolist() if hasattr(row, "tolist") else row for row in positives]
        lengths = [len(row) for row in rows]
        indices = torch.tensor(list(chain.from_iterable(rows)) or [-1], device="cpu")
    except (TypeError, ValueError, RuntimeError):
        indices = None
    if indices is None or indices.ndim != 1 or indices.dtype not in _INDEX_DTYPES:
        raise TypeError(
            "positives must have one list of integer class indices for each sample, such as "
            f"[[3, 17], [], [42]]; got {reprlib.repr(positives)}"
        )
    columns = torch.arange(max([1, *lengths]), device="cpu")
    mask = columns < torch.tensor(lengths, device="cpu")[:, None]
    padded = torch.full(mask.shape, -1, device="cpu").masked_scatter(mask, indices.long())
    return padded.to(device, non_blocking=True)
