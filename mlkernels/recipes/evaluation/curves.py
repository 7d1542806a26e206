"""Precision-recall curves: exact for one class, and from a histogram for many together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.evaluation.blocks import iter_labeled_blocks
from mlkernels.recipes.evaluation.logit_file import Logits

_BIN_COUNT = 2**16
_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Curve:
    """The confusion counts when predicting from each distinct logit of a positive, ascending.

    Attributes:
        logits: float64 `[m]`.
        thresholds: `[m]`: the center of the gap between that logit and the next lower negative's.
        true_positives: `[m]`.
        false_positives: `[m]`.
    """

    logits: np.ndarray
    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    @property
    def precisions(self) -> np.ndarray:
        """The precision `[m]`, in [0, 1]."""
        return self.true_positives / (self.true_positives + self.false_positives)

    def compute_average_precision(self) -> float:
        """Return the mean over positives of the precision at their logit, as scikit-learn does."""
        recall_steps = -np.diff(self.true_positives, append=0) / self.true_positives[0]
        return float(recall_steps @ self.precisions)


@dataclass(frozen=True)
class Ranking:
    """One class's sorted logits, without those whose label is unknown."""

    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def from_labels(cls, logits: np.ndarray, labels: np.ndarray) -> "Ranking":
        """Build the ranking from one row of a `ClassBlock`."""
        return cls(np.sort(logits[labels == 1]), np.sort(logits[labels == 0]))

    def count_predictions(self, threshold: float) -> tuple[int, int]:
        """Return the numbers of true and false positives with a logit of at least `threshold`."""
        true_positives = np.count_nonzero(self.positives >= threshold)
        return int(true_positives), int(np.count_nonzero(self.negatives >= threshold))

    def compute_curve(self) -> Curve:
        """Return the curve, which is empty without a positive."""
        logits, first_indices = np.unique(self.positives, return_index=True)
        true_negatives = self.negatives.searchsorted(logits)
        return Curve(
            logits.astype(np.float64),
            _center_thresholds(logits, self.negatives),
            len(self.positives) - first_indices,
            len(self.negatives) - true_negatives,
        )


class Histogram:
    """Counts of positives and negatives by their logit, rounded to float16's 11 bits."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BIN_COUNT), np.int64)

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        """Count `logits` by their `labels`, of the same shape. Unknown labels are skipped."""
        rounded = torch.from_numpy(logits).clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        bins = rounded.add_(0).numpy().view(np.uint16)  # Adding 0 turns -0.0 into 0.0.
        for label in (0, 1):
            self._counts[label] += np.bincount(bins[labels == label], minlength=_BIN_COUNT)

    def get_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the ascending logits of the occupied bins, and their positives and negatives."""
        bins = np.flatnonzero(self._counts.any(0))
        logits = bins.astype(np.uint16).view(np.float16).astype(np.float64)
        order = logits.argsort()
        negatives, positives = self._counts[:, bins[order]]
        return logits[order], positives, negatives

    def compute_curve(self) -> Curve:
        """Return the curve of all counted logits together."""
        logits, positives, negatives = self.get_bins()
        mask = positives > 0
        counts = (count[::-1].cumsum()[::-1][mask] for count in (positives, negatives))
        return Curve(logits[mask], _center_thresholds(logits[mask], logits[negatives > 0]), *counts)


def iter_rankings(logits: Logits, targets: Labels) -> Iterator[Ranking]:
    """Yield the ranking of each class, in order."""
    for block in iter_labeled_blocks(logits, targets):
        yield from map(Ranking.from_labels, block.logits, block.labels)


def _center_thresholds(logits: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the midpoint to the next lower of the sorted `negatives`, or `logits - 1`."""
    indices = negatives.searchsorted(logits)
    lower = logits.astype(np.float64) - 2
    lower[indices > 0] = negatives[indices[indices > 0] - 1]
    return (logits + lower) / 2
