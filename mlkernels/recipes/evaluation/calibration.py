"""Calibration: the affine map of logits under which scores are probabilities."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit
from torch import Tensor

from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.evaluation.blocks import (
    compute_logsumexp,
    is_finite,
    iter_labeled_blocks,
    iter_logit_blocks,
    resolve_targets,
)
from mlkernels.recipes.evaluation.curves import Histogram
from mlkernels.recipes.evaluation.logit_file import Logits
from mlkernels.utils.positives import Positives

# Logits that are no better than chance keep this deviation, and so their order in float32.
_MIN_CALIBRATED_STD = 0.05
_TEMPERATURE_RANGE = 1e-3, 1e2


@dataclass(frozen=True)
class Calibration:
    """The map `scale * logits + bias`, which keeps the order of the logits.

    Attributes:
        scale: A positive factor. For single-label data, the inverse of the temperature.
        bias: An offset, which is 0 for single-label data.
    """

    scale: float = 1.0
    bias: float = 0.0

    def apply_(self, logits: Tensor) -> Tensor:
        """Calibrate `logits` in place, and return them."""
        return logits.mul_(self.scale).add_(self.bias)


def fit_calibration(
    logits: Logits,
    targets: Labels | None = None,
    class_weights: Tensor | None = None,
    *,
    positives: Positives | None = None,
) -> Calibration:
    """Fit Platt scaling or, for class indices, a temperature, by maximum likelihood.

    The labels are smoothed by one pseudo-count, so separable data gives a finite scale. The result
    holds for images that resemble these, which the model must not have been trained on. If labels
    are unknown, it holds for those that resemble the known ones.

    Args:
        logits: `[n, N]`, finite.
        targets: As in `score`.
        class_weights: For class indices, the weight `[N]` of each class's images.
        positives: As in `score`.

    Returns:
        One calibration for all classes.
    """
    targets = resolve_targets(logits, targets, positives)
    if isinstance(targets, Tensor) and targets.ndim == 1:
        check_finite(logits)
        return _fit_temperature(logits, targets, class_weights)
    if class_weights is not None:
        raise ValueError("class_weights needs class indices [n] as targets, got multi-hot labels")
    return fit_platt_scaling(build_histogram(logits, targets))[0]


def check_finite(logits: Logits) -> None:
    """Raise `ValueError` if a logit is NaN or infinite."""
    if not is_finite(logits):
        raise ValueError("logits must be finite, got NaN or infinity")


def build_histogram(logits: Logits, targets: Labels) -> Histogram:
    """Count the logits of all classes, which must be finite and have a positive label."""
    check_finite(logits)
    histogram = Histogram()
    for block in iter_labeled_blocks(logits, targets):
        histogram.add(block.logits, block.labels)
    if not histogram.get_bins()[1].any():
        raise ValueError("targets must have a positive label, got 0 positives")
    return histogram


def fit_platt_scaling(histogram: Histogram) -> tuple[Calibration, bool]:
    """Return the calibration of the counted logits, and whether they are better than chance."""
    logits, positives, negatives = histogram.get_bins()
    counts, positive_count, negative_count = positives + negatives, positives.sum(), negatives.sum()
    mean = np.average(logits, weights=counts)
    std = math.sqrt(np.average((logits - mean) ** 2, weights=counts)) or 1.0
    features = np.stack([(logits - mean) / std, np.ones_like(logits)])
    smoothed = positives * (positive_count + 1) / (positive_count + 2)
    smoothed += negatives / (negative_count + 2)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        calibrated = parameters @ features
        loss = counts @ np.logaddexp(0, calibrated) - smoothed @ calibrated
        gradient = features @ (counts * expit(calibrated) - smoothed)
        return loss / positive_count, gradient / positive_count

    start = np.array([1.0, math.log((positive_count + 1) / (negative_count + 1))])
    bounds = [(_MIN_CALIBRATED_STD, None), (None, None)]
    slope, intercept = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds).x
    is_informative = bool(slope > _MIN_CALIBRATED_STD and len(logits) > 1 and negative_count > 0)
    return Calibration(float(slope / std), float(intercept - slope * mean / std)), is_informative


def _fit_temperature(logits: Logits, targets: Tensor, class_weights: Tensor | None) -> Calibration:
    row_count, num_classes = logits.shape
    if row_count == 0:
        raise ValueError("logits must have at least 1 row, got 0")
    weights = torch.ones(row_count) if class_weights is None else class_weights.cpu()[targets]
    # The cross-entropy at scale s is logsumexp(s * logits) - s * target_logits.
    smoothing = 1 / (row_count + 2)
    target_logits = torch.zeros(row_count, dtype=torch.float64)
    for classes, block in iter_logit_blocks(logits):
        is_target = targets[:, None] == torch.arange(num_classes)[classes]
        target_logits += (block * is_target).sum(1) * (1 - smoothing)
        target_logits += block.sum(1) * smoothing / num_classes

    def compute_loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        return ((compute_logsumexp(logits, scale) - scale * target_logits) * weights).sum().item()

    result = minimize_scalar(
        compute_loss, bounds=tuple(np.log(_TEMPERATURE_RANGE)), options={"xatol": 1e-3}
    )
    return Calibration(math.exp(-result.x))
