"""Classification metrics, in percent."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from mlkernels.recipes.data.sparse_labels import Labels, SparseLabels

_BLOCK_NUMEL = 2**22

BALANCED_ACCURACY = "class mean"
"""The key of balanced accuracy in `score` and in `results.json`."""


def score(logits: Tensor, targets: Labels) -> dict[str, float]:
    """Compute the standard metrics. The first key is the one to rank models by.

    Args:
        logits: `[n, N]`. If any is not finite, every metric is NaN.
        targets: Class indices `[n]`, or multi-hot labels `[n, N]`, dense or sparse.

    Returns:
        `mAP` for multi-hot labels; otherwise `top-1` and `class mean` (balanced accuracy). Means
        over classes exclude classes with no example.
    """
    class_mean = class_scores(logits, targets).nanmean().item()
    if isinstance(targets, SparseLabels) or targets.ndim == 2:
        return {"mAP": class_mean}
    top1 = 100 * (logits.argmax(1) == targets).double().mean().item()
    return {"top-1": math.nan if math.isnan(class_mean) else top1, BALANCED_ACCURACY: class_mean}


def class_scores(logits: Tensor, targets: Labels) -> Tensor:
    """Compute each class's average precision, or its recall if `targets` are class indices.

    Args:
        logits: `[n, N]`. If any is not finite, every score is NaN.
        targets: Class indices `[n]`, or multi-hot labels `[n, N]`, dense or sparse.

    Returns:
        float64 `[N]`, with NaN for a class that has no example.
    """
    num_classes = logits.shape[1]
    scores = logits.new_full([num_classes], math.nan).double()
    if not all(block.isfinite().all() for block in logits.split(_get_block_rows(logits))):
        return scores
    if isinstance(targets, Tensor) and targets.ndim == 1:
        correct_counts = targets[logits.argmax(1) == targets].bincount(minlength=num_classes)
        return 100 * correct_counts.double() / targets.bincount(minlength=num_classes)
    for index, column in _iter_positive_columns(targets):
        scores[index] = 100 * average_precision_score(column, logits[:, index])
    return scores


def compute_micro_f1(logits: Tensor, targets: Labels, thresholds: Tensor) -> float:
    """Compute the F1 score over all (image, class) pairs.

    Args:
        logits: `[n, N]`.
        targets: Multi-hot labels `[n, N]`, dense or sparse.
        thresholds: The probability `[N]` from which each class is predicted.

    Returns:
        The score, or NaN if no label is positive or predicted.
    """
    true_positive_count = total_count = torch.tensor(0)
    block_rows = _get_block_rows(logits)
    for start in range(0, len(logits), block_rows):
        rows = slice(start, start + block_rows)
        predicted, actual = logits[rows].sigmoid() >= thresholds, targets[rows].bool()
        true_positive_count = true_positive_count + (predicted & actual).count_nonzero()
        total_count = total_count + predicted.count_nonzero() + actual.count_nonzero()
    return (200 * true_positive_count / total_count).item()


def _get_block_rows(logits: Tensor) -> int:
    """Return how many rows to process at once, which bounds the size of temporaries."""
    return max(1, _BLOCK_NUMEL // max(1, logits.shape[1]))


def _iter_positive_columns(targets: Labels) -> Iterator[tuple[int, Tensor]]:
    """Yield the index and the dense column `[n]` of each class that has a positive label."""
    if isinstance(targets, Tensor):
        yield from ((i, targets[:, i]) for i in targets.any(0).nonzero().flatten().tolist())
        return
    yield from ((i, targets[:, i]) for i in np.flatnonzero(targets.count(1)).tolist())
