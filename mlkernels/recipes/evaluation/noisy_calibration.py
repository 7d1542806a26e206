"""Calibration of each class against multi-hot labels of which some are flipped."""

import math

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.evaluation.blocks import iter_labeled_blocks
from mlkernels.recipes.evaluation.calibration import fit_calibration
from mlkernels.recipes.evaluation.logit_file import Logits

_BIN_LOGITS = np.linspace(-16, 12, 57)  # Of the logits after one calibration for all classes.
_L2_PENALTY = 2.0  # On each class's deviation from the shared scale and bias.
_LOGIT_FLIP_RATE_RANGE = -16, -2
_MAX_ITERATIONS = 100


def fit_noisy_calibration(logits: Logits, targets: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Fit each class's map from its logit to the log-odds of its true label.

    The model is `P(label = 1) = rate + (1 - 2 * rate) * sigmoid(scale * logit + bias)`. The flip
    rate absorbs wrong labels, which would otherwise flatten every class's slope. A class whose true
    positives often score low gets a flatter one, so that they do not outrank real errors.

    Args:
        logits: `[n, N]`, finite.
        targets: Multi-hot labels `[n, N]`; -1 is unknown.

    Returns:
        The positive scales `[N]` and the biases `[N]`.
    """
    shared = fit_calibration(logits, targets)
    negatives, positives = _count_labels(logits, targets, shared.scale, shared.bias)

    def unpack(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_scales, biases = parameters[1:3, None] + parameters[3:].reshape(2, -1)
        return np.exp(log_scales), biases

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rate, deviations, (scales, biases) = (
            expit(parameters[0]),
            parameters[3:],
            unpack(parameters),
        )
        clean = expit(scales[:, None] * _BIN_LOGITS + biases[:, None])
        noisy = rate + (1 - 2 * rate) * clean
        loss = -(positives * np.log(noisy) + negatives * np.log1p(-noisy)).sum()
        noisy_gradient = negatives / (1 - noisy) - positives / noisy
        logit_gradient = noisy_gradient * (1 - 2 * rate) * clean * (1 - clean)
        class_gradient = np.stack([logit_gradient @ _BIN_LOGITS * scales, logit_gradient.sum(1)])
        return loss + _L2_PENALTY * deviations @ deviations, np.r_[
            (noisy_gradient * (1 - 2 * clean)).sum() * rate * (1 - rate),
            class_gradient.sum(1),
            class_gradient.ravel() + 2 * _L2_PENALTY * deviations,
        ]

    # The logit of the rate, the shared log scale and bias, then each class's deviation from them.
    start = np.zeros(3 + 2 * len(positives))
    start[0] = math.log(0.1 * positives.sum() / (positives + negatives).sum())
    bounds = [_LOGIT_FLIP_RATE_RANGE, *[(-1, 1)] * (len(start) - 1)]
    options = {"maxiter": _MAX_ITERATIONS}
    result = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, options=options)
    scales, biases = unpack(result.x)
    return scales * shared.scale, scales * shared.bias + biases


def _count_labels(logits: Logits, targets: Labels, scale: float, bias: float) -> np.ndarray:
    """Return `[2, N, bin_count]`: each class's negatives and positives by the nearest bin."""
    bin_count, step = len(_BIN_LOGITS), float(_BIN_LOGITS[1] - _BIN_LOGITS[0])
    # Allocated once: results kept between the blocks' temporaries would fragment the heap.
    counts = np.empty((2, logits.shape[1], bin_count))
    for block in iter_labeled_blocks(logits, targets, scale / step, (bias - _BIN_LOGITS[0]) / step):
        bins = block.logits.round().clip(0, bin_count - 1).astype(np.int64)
        bins += bin_count * np.arange(len(bins))[:, None]
        for label in (0, 1):
            flat_counts = np.bincount(bins[block.labels == label], minlength=len(bins) * bin_count)
            counts[label, block.classes] = flat_counts.reshape(-1, bin_count)
    return counts
