"""Decision thresholds for multi-label models: for the best F1, or for a minimum precision."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import bdtrc, expit, logit
from torch import Tensor

from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.blocks import iter_labeled_blocks, resolve_targets
from mlkernels.recipes.evaluation.calibration import (
    build_histogram,
    check_finite,
    fit_platt_scaling,
)
from mlkernels.recipes.evaluation.curves import Curve, Histogram, Ranking, iter_rankings
from mlkernels.recipes.evaluation.logit_file import Logits
from mlkernels.recipes.evaluation.metrics import Thresholds, convert_thresholds
from mlkernels.utils.positives import Positives

DEFAULT_CONFIDENCE = 0.9

# The number of held-out positives at which a class's own threshold gets half the weight.
_SHRINKAGE_POSITIVES = 300
_LOGIT_MARGIN = 0.01  # Exceeds the rounding differences between batch sizes.


@dataclass(frozen=True)
class PrecisionThresholds:
    """The result of `fit_precision_thresholds`. Classes are given by their indices.

    Attributes:
        thresholds: Probabilities `[N]`.
        precision: The requested precision.
        confidence: The confidence level of the bounds.
        min_positives: The number of positives without an error that the bound requires.
        too_few_positives: The classes that have fewer.
        too_many_errors: The classes that have enough, and yet no threshold that meets the bound.
        has_shared_bound: Whether the predictions of those two groups meet the bound together.
    """

    thresholds: Tensor
    precision: float
    confidence: float
    min_positives: int
    too_few_positives: list[int]
    too_many_errors: list[int]
    has_shared_bound: bool


def fit_thresholds(
    logits: Logits, targets: Labels | None = None, *, positives: Positives | None = None
) -> Tensor:
    """Fit a probability threshold for each class, on data that the model was not trained on.

    A threshold fitted to a few positives overfits. So each class's F1-optimal logit is shrunk
    toward one for micro-F1, with weight `positives / (positives + 300)` on its own.

    Args:
        logits: `[n, N]`, finite.
        targets: Multi-hot labels `[n, N]` with at least one positive; -1 is unknown.
        positives: As in `score`.

    Returns:
        Probabilities `[N]`. A class is predicted if its probability is at least its threshold.
    """
    targets = _resolve_multi_hot_targets(logits, targets, positives)
    thresholds = np.full(logits.shape[1], _maximize_expected_f1(build_histogram(logits, targets)))
    for index, ranking in enumerate(iter_rankings(logits, targets)):
        if support := len(ranking.positives):
            weight = support / (support + _SHRINKAGE_POSITIVES)
            thresholds[index] += weight * (
                _maximize_f1(ranking.compute_curve()) - thresholds[index]
            )
    return torch.from_numpy(expit(thresholds)).float()


def fit_precision_thresholds(
    logits: Logits,
    targets: Labels,
    precision: float,
    *,
    confidence: float = DEFAULT_CONFIDENCE,
    thresholds: Thresholds | None = None,
) -> PrecisionThresholds:
    """Fit the lowest thresholds that reach `precision` on new images from the same source.

    The precision observed at a fitted threshold is optimistic, so its one-sided Clopper-Pearson
    bound must reach `precision`. Classes that cannot meet it alone share one threshold at which
    their predictions meet it together; if there is none, the probability `precision` or their
    current threshold, whichever is higher. It is raised for each class whose observed precision is
    still lower.

    Args:
        logits: `[n, N]`, finite, of images that the model was not trained on.
        targets: Multi-hot labels `[n, N]`; -1 is unknown.
        precision: The minimum precision, in (0, 1).
        confidence: The confidence level of the bound, in [0.5, 1).
        thresholds: The current probabilities `[N]`, by default 0.5. A class with no known label
            keeps its own.

    Returns:
        The thresholds, and the classes that have no bound of their own.
    """
    targets = _resolve_multi_hot_targets(logits, targets, None)
    check_precision(precision, confidence)
    check_finite(logits)
    fitted = convert_thresholds(thresholds, logits.shape[1])
    histogram, support_by_class = Histogram(), {}
    for block in iter_labeled_blocks(logits, targets):
        is_shared = (block.labels >= 0).any(1)
        for row in np.flatnonzero(is_shared).tolist():
            ranking = Ranking.from_labels(block.logits[row], block.labels[row])
            threshold = _find_bounded_threshold(ranking.compute_curve(), precision, confidence)
            if threshold is None:
                support_by_class[block.classes.start + row] = len(ranking.positives)
            else:
                fitted[block.classes.start + row], is_shared[row] = expit(threshold), False
        histogram.add(block.logits[is_shared], block.labels[is_shared])

    shared = _find_bounded_threshold(histogram.compute_curve(), precision, confidence)
    for index, ranking in enumerate(iter_rankings(logits, targets)):
        if index in support_by_class:
            minimum = logit(max(precision, fitted[index])) if shared is None else shared
            fitted[index] = expit(_raise_threshold(ranking, minimum, precision))
    min_positives = int(np.ceil(np.log(1 - confidence) / np.log(precision)))
    return PrecisionThresholds(
        torch.from_numpy(fitted),
        precision,
        confidence,
        min_positives,
        [index for index, support in support_by_class.items() if support < min_positives],
        [index for index, support in support_by_class.items() if support >= min_positives],
        shared is not None,
    )


def check_precision(precision: float, confidence: float) -> None:
    """Raise `InputError` if an argument of `fit_precision_thresholds` is out of range."""
    if not 0 < precision < 1:
        raise InputError(f"precision must be in (0, 1), such as 0.95, got {precision}")
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be in [0.5, 1), got {confidence}")


def _resolve_multi_hot_targets(
    logits: Logits, targets: Labels | None, positives: Positives | None
) -> Labels:
    targets = resolve_targets(logits, targets, positives)
    if targets.ndim != 2:
        raise ValueError(
            f"targets must be multi-hot labels {list(logits.shape)}, got {list(targets.shape)}"
        )
    return targets


def _maximize_expected_f1(histogram: Histogram) -> float:
    """Return the logit threshold with the highest expected F1 after Platt scaling.

    The empirical F1 curve is flat and noisy near its peak, so its argmax varies far more.
    """
    calibration, is_informative = fit_platt_scaling(histogram)
    if not is_informative:
        return _maximize_f1(histogram.compute_curve())
    logits, positives, negatives = (values[::-1] for values in histogram.get_bins())
    counts = positives + negatives
    true_positives = (counts * expit(calibration.scale * logits + calibration.bias)).cumsum()
    max_f1 = (2 * true_positives / (counts.cumsum() + true_positives[-1])).max()
    # A prediction raises the expected F1 if its probability exceeds half of that F1.
    return float(logit(max_f1 / 2) - calibration.bias) / calibration.scale


def _maximize_f1(curve: Curve) -> float:
    """Return the logit threshold with the highest observed F1."""
    predicted_counts = curve.true_positives + curve.false_positives
    f1 = 2 * curve.true_positives / (predicted_counts + curve.true_positives[0])
    return float(curve.thresholds[f1.argmax()])


def _find_bounded_threshold(curve: Curve, precision: float, confidence: float) -> float | None:
    """Return the lowest logit threshold whose lower confidence bound reaches `precision`."""
    predicted_counts = curve.true_positives + curve.false_positives
    # The probability of at least as many true positives, were the precision just `precision`.
    p_values = bdtrc(curve.true_positives - 1, predicted_counts, precision)
    thresholds = curve.thresholds[p_values <= 1 - confidence]
    return float(thresholds[0]) if len(thresholds) else None


def _raise_threshold(ranking: Ranking, minimum: float, precision: float) -> float:
    """Return the lowest logit threshold from `minimum` with no observed precision below target."""
    true_positives, false_positives = ranking.count_predictions(minimum)
    if true_positives >= precision * (true_positives + false_positives):
        return minimum
    curve = ranking.compute_curve()
    thresholds = curve.thresholds[(curve.logits >= minimum) & (curve.precisions >= precision)]
    return float(thresholds[0] if len(thresholds) else ranking.negatives[-1] + _LOGIT_MARGIN)
