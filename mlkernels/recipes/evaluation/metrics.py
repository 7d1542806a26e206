"""Classification metrics, in percent. Unknown labels count neither for nor against a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.evaluation.blocks import (
    compute_argmax,
    is_finite,
    iter_labeled_blocks,
    resolve_targets,
)
from mlkernels.recipes.evaluation.curves import Ranking, iter_rankings
from mlkernels.recipes.evaluation.logit_file import Logits
from mlkernels.utils.positives import Positives

Thresholds = Tensor | Sequence[float]

BALANCED_ACCURACY = "class mean"
"""The key of balanced accuracy in `score` and in `results.json`."""

_CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class ClassMetrics:
    """One class's results. A metric is in percent, or NaN where it is undefined.

    Attributes:
        name: The class name.
        support: The number of positive labels.
        average_precision: NaN without a positive, or if every other label is unknown.
        true_positives: The number of predictions that have a positive label.
        false_positives: The number of predictions that have a negative label.
        threshold: The probability from which the class is predicted; None for single-label data.
    """

    name: str
    support: int
    average_precision: float
    true_positives: int
    false_positives: int
    threshold: float | None

    @property
    def precision(self) -> float:
        """NaN if the class is never predicted."""
        return _to_percent(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> float:
        """NaN without a positive."""
        return _to_percent(self.true_positives, self.support)

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall; 0 if there is no true positive."""
        predicted_count = self.true_positives + self.false_positives
        return _to_percent(2 * self.true_positives, predicted_count + self.support)


def score(
    logits: Logits,
    targets: Labels | None = None,
    thresholds: Thresholds | None = None,
    *,
    positives: Positives | None = None,
) -> dict[str, float]:
    """Compute the standard metrics. The first key is the one to rank models by.

    Args:
        logits: `[n, N]`. If any is not finite, every metric is NaN.
        targets: Class indices `[n]`, or multi-hot labels `[n, N]`, dense or sparse, with -1 for an
            unknown label.
        thresholds: The probability `[N]` from which each class is predicted.
        positives: In place of `targets`, as in `AsymmetricLoss`: class indices `[n, K]`, padded
            with -1, or a list of them for each image.

    Returns:
        `mAP` for multi-hot labels and, with `thresholds`, `micro-F1`; otherwise `top-1` and
        `class mean` (balanced accuracy). Means over classes exclude classes with no example.
    """
    targets = resolve_targets(logits, targets, positives)
    if targets.ndim == 1:
        recalls = class_scores(logits, targets).cpu()
        weights = torch.as_tensor(targets).bincount(minlength=len(recalls))
        top_1 = ((recalls * weights)[weights > 0].sum() / len(targets)).item()
        return {"top-1": top_1, BALANCED_ACCURACY: recalls.nanmean().item()}
    metrics = {"mAP": class_scores(logits, targets).nanmean().item()}
    if thresholds is not None:
        metrics["micro-F1"] = _compute_micro_f1(logits, targets, thresholds)
    return metrics


def class_scores(
    logits: Logits, targets: Labels | None = None, *, positives: Positives | None = None
) -> Tensor:
    """Compute each class's average precision, or its recall if `targets` are class indices.

    Args:
        logits: `[n, N]`. If any is not finite, every score is NaN.
        targets: As in `score`.
        positives: As in `score`.

    Returns:
        float64 `[N]`, with NaN for a class that has no positive, or only positive and unknown
        labels.
    """
    targets = resolve_targets(logits, targets, positives)
    row_count, num_classes = logits.shape
    if not is_finite(logits):
        scores = torch.full([num_classes], math.nan, dtype=torch.float64)
    elif isinstance(targets, Tensor) and targets.ndim == 1:
        correct_counts = targets[compute_argmax(logits) == targets].bincount(minlength=num_classes)
        scores = 100 * correct_counts.double() / targets.bincount(minlength=num_classes)
    else:
        values = [_compute_average_precision(r, row_count) for r in iter_rankings(logits, targets)]
        scores = torch.tensor(values, dtype=torch.float64)
    return scores.to(logits.device) if isinstance(logits, Tensor) else scores


def compute_class_metrics(
    logits: Logits,
    targets: Labels,
    class_names: Sequence[str],
    thresholds: Thresholds | None = None,
) -> list[ClassMetrics]:
    """Compute each class's support, average precision, precision and recall.

    Args:
        logits: `[n, N]`, finite.
        targets: As in `score`.
        class_names: The `N` names.
        thresholds: The probabilities `[N]` for multi-hot labels; by default 0.5. With class
            indices, the most probable class is predicted.

    Returns:
        The classes, worst first: by F1, then by average precision. Those without a positive are
        last.
    """
    targets = resolve_targets(logits, targets, None)
    row_count, num_classes = logits.shape
    probabilities = convert_thresholds(thresholds, num_classes).tolist()
    predictions = compute_argmax(logits).numpy() if targets.ndim == 1 else None
    if predictions is not None:
        is_correct = predictions == np.asarray(targets)
        counts = [np.bincount(predictions[m], None, num_classes) for m in (is_correct, ~is_correct)]
    rows = []
    rankings = zip(class_names, iter_rankings(logits, targets), strict=True)
    for index, (name, ranking) in enumerate(rankings):
        if predictions is None:
            threshold = probabilities[index]
            true_positives, false_positives = ranking.count_predictions(logit(threshold))
        else:
            threshold = None
            true_positives, false_positives = (int(count[index]) for count in counts)
        support, precision = len(ranking.positives), _compute_average_precision(ranking, row_count)
        rows.append(
            ClassMetrics(name, support, precision, true_positives, false_positives, threshold)
        )
    return sorted(rows, key=_get_sort_key)


def pool_classes(classes: Sequence[ClassMetrics]) -> ClassMetrics:
    """Return the sums of the counts of `classes`, whose metrics are the micro averages."""
    counts = np.sum([(c.support, c.true_positives, c.false_positives) for c in classes], 0)
    support, true_positives, false_positives = counts.tolist()
    return ClassMetrics("", support, math.nan, true_positives, false_positives, None)


def compute_calibration_error(logits: Logits, targets: Labels) -> float:
    """Compute the expected calibration error of the probabilities above 0.1, in percent.

    Lower ones are excluded: most labels are easy negatives, which would hide any error.

    Args:
        logits: `[n, N]`, finite.
        targets: As in `score`.

    Returns:
        The mean distance between probability and frequency of positives in bins of width 0.1, or
        NaN if no probability is above 0.1.
    """
    residuals, count = np.zeros(_CALIBRATION_BIN_COUNT + 1), 0
    for block in iter_labeled_blocks(logits, resolve_targets(logits, targets, None)):
        mask = (block.logits > logit(1 / _CALIBRATION_BIN_COUNT)) & (block.labels >= 0)
        probabilities = expit(block.logits[mask])
        bins = np.ceil(probabilities * _CALIBRATION_BIN_COUNT).astype(np.int64)
        residuals += np.bincount(bins, probabilities - block.labels[mask], len(residuals))
        count += len(bins)
    return _to_percent(float(np.abs(residuals).sum()), count)


def convert_thresholds(thresholds: Thresholds | None, num_classes: int) -> np.ndarray:
    """Validate `thresholds`, by default 0.5, and return them as float64 probabilities `[N]`."""
    if thresholds is None:
        return np.full(num_classes, DEFAULT_THRESHOLD)
    values = np.array(thresholds.tolist() if isinstance(thresholds, Tensor) else thresholds, float)
    if values.shape != (num_classes,):
        raise ValueError(f"thresholds must be [{num_classes}], got {list(values.shape)}")
    if (invalid := values[~((values >= 0) & (values <= 1))]).size:
        raise ValueError(f"thresholds must be probabilities in [0, 1], got {invalid[0]}")
    return values


def _compute_average_precision(ranking: Ranking, row_count: int) -> float:
    support = len(ranking.positives)
    if support == 0 or (len(ranking.negatives) == 0 and support < row_count):
        return math.nan
    return 100 * ranking.compute_curve().compute_average_precision()


def _compute_micro_f1(logits: Logits, targets: Labels, thresholds: Thresholds) -> float:
    logit_thresholds = logit(convert_thresholds(thresholds, logits.shape[1]))
    true_positives = total_count = 0
    for block in iter_labeled_blocks(logits, targets):
        if not np.isfinite(block.logits).all():
            return math.nan
        predicted = block.labels[block.logits >= logit_thresholds[block.classes, None]]
        true_positives += int(np.count_nonzero(predicted == 1))
        total_count += int(np.count_nonzero(predicted >= 0) + np.count_nonzero(block.labels == 1))
    return _to_percent(2 * true_positives, total_count)


def _get_sort_key(row: ClassMetrics) -> tuple[float, float]:
    if row.support == 0:
        return math.inf, -row.false_positives
    return row.f1, math.inf if math.isnan(row.average_precision) else row.average_precision


def _to_percent(numerator: float, denominator: float) -> float:
    return 100 * numerator / denominator if denominator else math.nan
