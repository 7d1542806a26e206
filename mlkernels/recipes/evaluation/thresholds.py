"""Decision thresholds for multi-label models."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

# The number of held-out positives at which a class's own threshold gets half the weight.
_SHRINKAGE_POSITIVES = 300
# Calibration rescales the logits to this deviation, so that its L2 penalty is always weak.
_CALIBRATION_STD = 10


def fit_thresholds(logits: Tensor, targets: Tensor) -> Tensor:
    """Fit a probability threshold for each class, on data that the model was not trained on.

    A threshold fitted to a few positives overfits. So each class's F1-optimal logit is shrunk
    toward one for micro-F1, with weight `positives / (positives + 300)` on its own.

    Args:
        logits: `[n, N]`, finite.
        targets: Multi-hot labels `[n, N]` with at least one positive.

    Returns:
        Probabilities `[N]`. A class is predicted if its probability is at least its threshold.
    """
    if logits.shape != targets.shape or not targets.any():
        raise ValueError(
            f"targets must have the shape of logits, {list(logits.shape)}, and a positive label; "
            f"got shape {list(targets.shape)} with {targets.count_nonzero()} positives"
        )
    logits, targets = logits.detach().float().cpu(), targets.bool().cpu()
    global_threshold = _maximize_expected_f1(logits.flatten(), targets.flatten())
    thresholds = global_threshold.repeat(logits.shape[1])
    for index in targets.any(0).nonzero().flatten().tolist():
        positive_count = targets[:, index].count_nonzero().item()
        thresholds[index] = global_threshold.lerp(
            _maximize_f1(logits[:, index], targets[:, index]),
            positive_count / (positive_count + _SHRINKAGE_POSITIVES),
        )
    return thresholds.sigmoid()


def _maximize_expected_f1(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the logit threshold with the highest expected F1 after Platt scaling.

    The empirical F1 curve is flat and noisy near its peak, so its argmax varies far more.
    """
    if targets.all() or logits.min() == logits.max():
        return _maximize_f1(logits, targets)
    scale = _CALIBRATION_STD / logits.std()
    calibration = LogisticRegression().fit((logits * scale)[:, None].numpy(), targets.numpy())
    slope, intercept = calibration.coef_.item() * scale, calibration.intercept_.item()
    if slope <= 0:  # The logits are no better than chance.
        return _maximize_f1(logits, targets)
    probabilities = (slope * logits.sort(descending=True).values + intercept).double().sigmoid()
    predicted_counts = torch.arange(1, len(logits) + 1)
    max_f1 = (2 * probabilities.cumsum(0) / (predicted_counts + probabilities.sum())).max()
    # A prediction raises the expected F1 if its probability exceeds half of that F1.
    return ((max_f1 / 2).logit().to(logits) - intercept) / slope


def _maximize_f1(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the F1-optimal logit threshold, centered in the gap below a positive's logit."""
    candidates, negatives = logits[targets].sort().values, logits[~targets].sort().values
    true_positives = len(candidates) - torch.searchsorted(candidates, candidates)
    true_negatives = torch.searchsorted(negatives, candidates)
    f1 = true_positives / (true_positives + len(negatives) - true_negatives + len(candidates))
    best = f1.argmax()
    if true_negatives[best] == 0:  # Everything is predicted, so the gap has no lower end.
        return candidates[best] - 1
    return (candidates[best] + negatives[true_negatives[best] - 1]) / 2
