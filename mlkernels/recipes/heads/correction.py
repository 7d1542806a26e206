"""Fitting a linear correction of pretrained logits, from any number of labeled images.

The corrected logits are `scale * logits + embeddings @ weight.T + bias`. Gaussian priors keep them
near the pretrained logits while labels are few, so no hyperparameter needs held-out images. The
problem is convex, and L-BFGS solves it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The standard deviations of the priors. The embeddings are unit vectors.
_MULTI_LABEL_WEIGHT_STD, _SINGLE_LABEL_WEIGHT_STD = 6.0, 24.0
_SHARED_SCALE_STD, _CLASS_SCALE_STD = 0.5, 0.1
_SHARED_BIAS_STD, _CLASS_BIAS_STD = 3.0, 1.0
_MAX_ITERATIONS, _HISTORY_SIZE = 100, 10
BLOCK_NUMEL = 2**22


class Correction(NamedTuple):
    """`scale` `[N]`, `weight` `[N, C]` and `bias` `[N]`."""

    scale: Tensor
    weight: Tensor
    bias: Tensor


@torch.enable_grad()
def fit_correction(
    logits: Tensor, embeddings: Tensor, targets: Tensor, is_trained: Tensor | None = None
) -> Correction:
    """Return the correction with the highest posterior probability.

    Args:
        logits: The pretrained logits `[n, N]`.
        embeddings: Unit image embeddings `[n, C]`, on the device that computes the fit.
        targets: Class indices `[n]`, or `[n, N]` with -1 for an unknown label.
        is_trained: Bool `[N]`, False for the classes whose logits must not change.
    """
    class_count, device = logits.shape[1], embeddings.device
    is_trained = torch.ones(class_count, dtype=torch.bool) if is_trained is None else is_trained
    # Softmax logits have an arbitrary offset in each row, so only a common scale has a meaning.
    class_scale_std = _CLASS_SCALE_STD if targets.ndim == 2 else 0.0
    shared_scale_std = _SHARED_SCALE_STD if targets.ndim == 2 or is_trained.all() else 0.0
    weight_std = _MULTI_LABEL_WEIGHT_STD if targets.ndim == 2 else _SINGLE_LABEL_WEIGHT_STD
    mask, mean = is_trained.to(device), embeddings.mean(0)
    # In units of the priors' standard deviations, which also conditions the problem.
    shapes = (class_count, len(mean)), class_count, class_count, 1, 1
    variables = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]

    def build_correction() -> Correction:
        weight, class_scale, class_bias, shared_scale, shared_bias = variables
        weight = weight_std * weight * mask[:, None]
        scale = 1 + (shared_scale_std * shared_scale + class_scale_std * class_scale) * mask
        bias = (_SHARED_BIAS_STD * shared_bias + _CLASS_BIAS_STD * class_bias) * mask
        return Correction(scale, weight, bias - weight @ mean)

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = torch.stack([variable.square().sum() for variable in variables]).sum() / 2
        penalty.backward()
        total = penalty.detach()
        for block, x, y in blocks:
            scale, weight, bias = build_correction()
            loss = _compute_log_loss(scale * block + F.linear(x, weight, bias), y)
            loss.backward()
            total = total + loss.detach()
        return total

    row_count = max(1, BLOCK_NUMEL // class_count)
    tensors = (tensor.to(device).split(row_count) for tensor in (logits, embeddings, targets))
    blocks = list(zip(*tensors, strict=True))
    optimizer = torch.optim.LBFGS(
        variables,
        max_iter=_MAX_ITERATIONS,
        history_size=_HISTORY_SIZE,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(compute_loss)
    return Correction(*(tensor.detach().cpu() for tensor in build_correction()))


def _compute_log_loss(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.ndim == 1:
        return F.cross_entropy(logits, targets, reduction="sum")
    return F.binary_cross_entropy_with_logits(
        logits, targets.float(), targets >= 0, reduction="sum"
    )
