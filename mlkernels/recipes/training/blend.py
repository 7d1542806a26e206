"""Fitting the blend of several heads' logits on held-out data, and building it as a module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor, nn

from mlkernels.heads.blend import BlendedHead
from mlkernels.recipes.data import Labels
from mlkernels.recipes.evaluation import Calibration, fit_calibration
from mlkernels.recipes.training.output_layers import rescale_logits

_MIN_CONTRIBUTION = 0.1  # A head with less does not justify its inference time.
_L2_PENALTY = 1e-4  # Keeps the coefficients finite if the held-out data is separable.
_BLOCK_NUMEL = 2**21
_MAX_ADJUSTMENT = 2.0


@dataclass(frozen=True)
class Blend:
    """The calibrated logits of `sum(weights[name] * logits[name]) - adjustment * log_prior`.

    Attributes:
        weights: Positive weights that sum to 1, by head name.
        adjustment: The strength of post-hoc logit adjustment (Menon et al., arXiv:2007.07314).
        log_prior: The centered log of each class's training frequency `[N]`, if adjusted.
        calibration: The scale and bias that are applied last.
    """

    weights: dict[str, float]
    adjustment: float = 0.0
    log_prior: Tensor | None = None
    calibration: Calibration | None = None

    def combine_logits(self, logits: Mapping[str, Tensor]) -> Tensor:
        """Return the blend `[n, N]` of each head's `logits`."""
        blended = torch.zeros_like(logits[next(iter(self.weights))])
        for name, weight in self.weights.items():
            blended.add_(logits[name], alpha=weight)
        if self.log_prior is not None:
            blended.sub_(self.log_prior, alpha=self.adjustment)
        return self.calibration.apply_(blended) if self.calibration else blended

    def calibrate(self, logits: Mapping[str, Tensor], labels: Labels) -> "Blend":
        """Return this uncalibrated blend with a calibration that is fitted on held-out `logits`."""
        class_weights = _get_class_weights(labels, self.log_prior)
        calibration = fit_calibration(self.combine_logits(logits), labels, class_weights)
        return replace(self, calibration=calibration)

    def build_head(self, heads: Mapping[str, nn.Module], num_classes: int) -> nn.Module:
        """Return one head that computes the blend. It contains `heads`, which are modified."""
        (name, weight_sum), *others = self.weights.items()
        head = heads[name]
        for name, weight in others:
            weight_sum += weight
            head = BlendedHead(head, heads[name], weight / weight_sum)
        if self.adjustment or self.calibration:
            bias = self.combine_logits(dict.fromkeys(self.weights, torch.zeros(num_classes)))
            scale = self.calibration.scale if self.calibration else 1.0
            rescale_logits(head, torch.full_like(bias, scale), bias)
        return head


def fit_blend(logits: Mapping[str, Tensor], labels: Labels, log_prior: Tensor | None) -> Blend:
    """Fit blend weights by non-negative logistic regression on the heads' held-out logits.

    The log loss is smooth, so a few hundred images decide the weights better than accuracy would.
    A head that contributes less than a tenth of the logits' deviation is dropped. The result is
    shrunk halfway toward the mean of the calibrated heads, because held-out images resemble the
    training set more than new images do. Neither step depends on the scale of a head's logits.

    Args:
        logits: Finite logits `[n, N]`, by head name.
        labels: Class indices `[n]`, or `[n, N]` with -1 for an unknown label.
        log_prior: `[N]` to fit logit adjustment too, with every class weighted equally.

    Returns:
        The uncalibrated blend of the remaining heads.
    """
    weights = dict.fromkeys(logits, 1.0)
    if len(logits) > 1:
        coefficients = _fit_coefficients([*logits.values()], labels, log_prior)[: len(logits)]
        contributions = coefficients * [_compute_std(values, labels) for values in logits.values()]
        if contributions.min() < _MIN_CONTRIBUTION * contributions.sum():
            weakest = list(logits)[contributions.argmin()]
            return fit_blend({k: v for k, v in logits.items() if k != weakest}, labels, log_prior)
        scales = [_fit_coefficients([values], labels, log_prior)[0] for values in logits.values()]
        shrunk = coefficients + np.array(scales) / len(logits)
        weights = dict(zip(logits, (shrunk / shrunk.sum()).tolist(), strict=True))
    if log_prior is None:
        return Blend(weights)
    scale, strength = _fit_coefficients([Blend(weights).combine_logits(logits)], labels, log_prior)
    return Blend(weights, float(min(strength / scale, _MAX_ADJUSTMENT)), log_prior)


def is_significantly_better(logits: Tensor, baseline_logits: Tensor, labels: Tensor) -> bool:
    """Return whether `logits` `[n, N]` gain over one standard error of balanced accuracy."""
    gains = (logits.argmax(1) == labels).float() - (baseline_logits.argmax(1) == labels).float()
    gains /= labels.bincount()[labels]
    return bool(gains.sum() > gains.norm())  # The standard error of a weighted sign test.


def _get_class_weights(labels: Labels, log_prior: Tensor | None) -> Tensor | None:
    """Return the weights `[N]` under which classes are equally frequent, if logits are adjusted."""
    if log_prior is None:
        return None
    return 1 / labels[:].bincount(minlength=len(log_prior)).clamp(min=1)


def _compute_std(logits: Tensor, labels: Labels) -> float:
    """Softmax ignores an offset of a whole row, so for class indices it is not counted."""
    variance = logits.var(1 if labels.ndim == 1 else None, correction=0).mean()
    return variance.sqrt().item() or 1.0


def _fit_coefficients(
    logits: Sequence[Tensor], labels: Labels, log_prior: Tensor | None
) -> np.ndarray:
    """Return the positive coefficients of `logits` and `-log_prior` with the lowest log loss."""
    terms = [*logits] if log_prior is None else [*logits, (-log_prior).expand_as(logits[0])]
    stds = torch.tensor([_compute_std(term, labels) for term in terms])
    class_weights, dense_labels = _get_class_weights(labels, log_prior), labels[:]
    if labels.ndim == 2:
        normalizer = (dense_labels == 1).count_nonzero().item()
    else:
        normalizer = len(labels) if class_weights is None else len(dense_labels.unique())
    block_rows = max(1, _BLOCK_NUMEL // logits[0].shape[1])

    @torch.enable_grad()
    def compute_loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        variables = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        total = _L2_PENALTY * np.square(values[:-1]).sum()
        gradient = 2 * _L2_PENALTY * np.append(values[:-1], 0)
        for targets, *blocks in zip(
            *(t.split(block_rows) for t in (dense_labels, *terms)), strict=True
        ):
            blended = torch.tensordot(variables[:-1] / stds, torch.stack(blocks), 1) + variables[-1]
            if targets.ndim == 2:
                loss = F.binary_cross_entropy_with_logits(
                    blended, targets.float(), targets >= 0, reduction="sum"
                )
            else:
                loss = F.cross_entropy(blended, targets, class_weights, reduction="sum")
            gradient += torch.autograd.grad(loss / normalizer, variables)[0].numpy()
            total += loss.item() / normalizer
        return total, gradient

    # A positive lower bound keeps the weights defined if no head is better than chance.
    bounds = [(1e-3, None)] * len(terms) + [(None, None)]
    start = np.array([1.0] * len(terms) + [0.0])
    options = {"ftol": 1e-6}  # The loss is float32.
    solution = minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds, options=options)
    return np.asarray(solution.x[:-1] / stds.numpy())
