"""Iteration over logits and labels in blocks of classes, which bounds the size of temporaries."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlkernels.recipes.data.sparse_labels import Labels, SparseLabels
from mlkernels.recipes.evaluation.logit_file import Logits
from mlkernels.utils.positives import Positives, pad_positives

BLOCK_NUMEL = 2**20


class ClassBlock(NamedTuple):
    """`k` consecutive classes, each against the rest.

    Attributes:
        classes: Their indices.
        logits: `[k, n]`, whose sigmoid is the probability, also for single-label data.
        labels: int8 `[k, n]`: 1 for positive, 0 for negative and -1 for unknown.
    """

    classes: slice
    logits: np.ndarray
    labels: np.ndarray


def resolve_targets(logits: Logits, targets: Labels | None, positives: Positives | None) -> Labels:
    """Validate the labels of `logits`, which are given as either `targets` or `positives`."""
    if len(logits.shape) != 2:
        raise ValueError(f"logits must be [n, N], got {list(logits.shape)}")
    row_count, num_classes = logits.shape
    if targets is None and positives is not None:
        targets = _convert_positives(positives, num_classes)
    elif targets is None or positives is not None:
        raise ValueError("pass exactly one of targets and positives")
    if tuple(targets.shape) not in ((row_count,), (row_count, num_classes)):
        raise ValueError(
            f"the labels must be [{row_count}] or [{row_count}, {num_classes}] to match logits, "
            f"got {list(targets.shape)}"
        )
    if isinstance(targets, Tensor) and targets.ndim == 1:
        targets = targets.cpu()
        _check_class_indices("targets", targets.numpy(), 0, num_classes)
        return targets.long()
    return targets


def iter_logit_blocks(logits: Logits) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block's classes and its logits `[n, k]`, on the CPU in at least float32."""
    row_count, num_classes = logits.shape
    block_size = max(1, BLOCK_NUMEL // max(1, row_count))
    for start in range(0, num_classes, block_size):
        classes = slice(start, min(start + block_size, num_classes))
        block = logits[:, classes].detach()
        yield classes, block.cpu().to(torch.promote_types(block.dtype, torch.float32))


def iter_labeled_blocks(
    logits: Logits, targets: Labels, scale: float = 1.0, bias: float = 0.0
) -> Iterator[ClassBlock]:
    """Yield the blocks of `scale * logits + bias` with their labels, from `resolve_targets`."""
    lse = compute_logsumexp(logits, scale)[:, None] + bias if targets.ndim == 1 else None
    for classes, block in iter_logit_blocks(logits):
        if (scale, bias) != (1, 0):
            block = scale * block + bias
        if lse is not None:
            log_probabilities = (block - lse).clamp(max=-torch.finfo(block.dtype).eps)
            block = log_probabilities - (-log_probabilities.expm1()).log()
        yield ClassBlock(classes, block.T.contiguous().numpy(), _get_labels(targets, classes))


def is_finite(logits: Logits) -> bool:
    """Return whether every logit is finite."""
    return all(np.isfinite(block.numpy()).all() for _, block in iter_logit_blocks(logits))


def compute_logsumexp(logits: Logits, scale: float = 1.0) -> Tensor:
    """Return `(scale * logits).logsumexp(1)`."""
    lse = torch.full([len(logits)], -torch.inf)
    for _, block in iter_logit_blocks(logits):
        lse = lse.logaddexp((scale * block).logsumexp(1))
    return lse


def compute_argmax(logits: Logits) -> Tensor:
    """Return `logits.argmax(1)`, on the CPU."""
    row_max = torch.full([len(logits)], -torch.inf)
    argmax = torch.zeros(len(logits), dtype=torch.int64)
    for classes, block in iter_logit_blocks(logits):
        values, indices = block.max(1)
        argmax = torch.where(values > row_max, indices + classes.start, argmax)
        row_max = row_max.maximum(values)
    return argmax


def _get_labels(targets: Labels, classes: slice) -> np.ndarray:
    """Return the labels of `classes`, as in `ClassBlock`."""
    if targets.ndim == 1:
        return (np.r_[classes][:, None] == np.asarray(targets)).view(np.int8)
    block = targets[:, classes].detach().cpu().T
    labels = block.to(torch.int8).contiguous()
    if block.dtype != torch.bool:
        is_invalid = (labels != block) | (labels.clamp(-1, 1) != labels)
        if is_invalid.any():
            value = block[is_invalid][0].item()
            raise ValueError(f"targets must be 1, 0 or -1 (unknown), got {value}")
    return labels.numpy()


def _convert_positives(positives: Positives, num_classes: int) -> SparseLabels:
    padded = pad_positives(positives).cpu().numpy()
    if padded.ndim != 2:
        raise ValueError(f"positives must be [n, K], got {list(padded.shape)}")
    _check_class_indices("positives", padded, -1, num_classes)
    mask = padded >= 0
    return SparseLabels.from_pairs(mask.nonzero()[0], padded[mask], (len(padded), num_classes))


def _check_class_indices(name: str, indices: np.ndarray, minimum: int, num_classes: int) -> None:
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer class indices, got {indices.dtype}")
    if (invalid := indices[(indices < minimum) | (indices >= num_classes)]).size:
        raise ValueError(f"{name} must be in [{minimum}, {num_classes - 1}], got {invalid[0]}")
