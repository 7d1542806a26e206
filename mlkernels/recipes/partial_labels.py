"""Multi-label metrics, in percent, when some labels are known at inference."""

import math

import torch
from torch import Tensor

from mlkernels.heads.ctran.labels import UNKNOWN
from mlkernels.recipes.evaluation import class_scores
from mlkernels.utils.validation import check_probability, check_shapes

_METRIC_NAMES = ("mAP", "CP", "CR", "CF1", "OP", "OR", "OF1")


def reveal(targets: Tensor, fraction: float, seed: int = 0) -> Tensor:
    """Sample the `known` argument of `CTranHead` from the true labels.

    Args:
        targets: Multi-hot labels `[n, N]`.
        fraction: The fraction of each image's labels to mark as known.
        seed: With one seed, a larger `fraction` selects a superset of a smaller one's labels.

    Returns:
        int64 `[n, N]`: the label where it is known, and -1 elsewhere.
    """
    check_shapes("reveal", targets=(targets, "n N"))
    check_probability("fraction", fraction)
    noise = torch.rand(targets.shape, generator=torch.Generator().manual_seed(seed))
    is_known = noise.argsort(dim=1) < round(fraction * targets.shape[1])
    return targets.long().where(is_known.to(targets.device), UNKNOWN)


def score_unknown(
    logits: Tensor, targets: Tensor, known: Tensor | None = None, threshold: float = 0.5
) -> dict[str, float]:
    """Compute multi-label metrics on the unknown labels only.

    Args:
        logits: `[n, N]`. If one of an unknown label is not finite, every metric is NaN.
        targets: Multi-hot labels `[n, N]`. One of -1 is not annotated, and is not scored.
        known: `[n, N]`, with -1 for an unknown label. By default all are unknown.
        threshold: A label is predicted if its probability is at least this.

    Returns:
        `mAP`, per-class precision, recall and F1 (`CP`, `CR`, `CF1`), and overall ones (`OP`, `OR`,
        `OF1`). Means over classes exclude classes with no unknown positive. `CF1` is the harmonic
        mean of `CP` and `CR`, as in the C-Tran paper.
    """
    check_shapes(
        "score_unknown", logits=(logits, "n N"), targets=(targets, "n N"), known=(known, "n N")
    )
    check_probability("threshold", threshold)
    if known is not None and not known.dtype.is_signed:
        raise TypeError(f"known must have a signed dtype to hold -1 (unknown), got {known.dtype}")
    if (invalid := targets[(targets != 0) & (targets != 1) & (targets.long() != UNKNOWN)]).numel():
        raise ValueError(f"targets must be 0 or 1, or -1 if not annotated; got {invalid[0].item()}")
    logits = logits.detach().cpu().double()
    unknown = torch.ones_like(logits).bool() if known is None else known.cpu() == UNKNOWN
    unknown &= targets.cpu() >= 0
    actual, predicted = targets.cpu().bool() & unknown, (logits.sigmoid() >= threshold) & unknown
    has_positive = actual.any(0)
    if not has_positive.any() or not logits[unknown].isfinite().all():
        return dict.fromkeys(_METRIC_NAMES, math.nan)

    average_precisions = [
        class_scores(logits[unknown[:, c], c, None], actual[unknown[:, c], c, None])
        for c in has_positive.nonzero().flatten().tolist()
    ]
    counts = torch.stack([actual & predicted, predicted, actual]).sum(1).double()
    values = (
        torch.cat(average_precisions).mean().item(),
        *_compute_precision_recall_f1(*counts[:, has_positive]),
        *_compute_precision_recall_f1(*counts.sum(1)),
    )
    return dict(zip(_METRIC_NAMES, values, strict=True))


def _compute_precision_recall_f1(
    true_positives: Tensor, predicted_counts: Tensor, actual_counts: Tensor
) -> tuple[float, float, float]:
    precision = 100 * (true_positives / predicted_counts.clamp(min=1)).mean().item()
    recall = 100 * (true_positives / actual_counts.clamp(min=1)).mean().item()
    return precision, recall, 2 * precision * recall / (precision + recall or 1)
