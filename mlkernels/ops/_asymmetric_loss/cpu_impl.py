"""The summed loss on the CPU, where the elements with a nonzero target can be gathered."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from mlkernels.ops._asymmetric_loss import reference
from mlkernels.ops._asymmetric_loss.config import AsymmetricLossConfig
from mlkernels.ops._common.cpu_negatives import NegativeLoss
from mlkernels.utils.tracing import is_eager

_MIN_NUMEL_FOR_CHUNKING = 2**13


def should_use_chunks(logits: Tensor, config: AsymmetricLossConfig) -> bool:
    """Whether `sum_losses` supports this call and is faster than the reference."""
    is_supported = config.reduction != "none" and config.gamma_neg >= 1 and config.smoothing == 0
    return (
        is_supported and logits.is_cpu and is_eager() and logits.numel() >= _MIN_NUMEL_FOR_CHUNKING
    )


def find_nonzero_targets(
    targets: Tensor | None, positives: Tensor | None, num_classes: int
) -> tuple[Tensor, Tensor]:
    """Return the flat index and the target of each element whose target is not 0."""
    if targets is not None:
        # For a sparse mask, numpy is five times as fast as `Tensor.nonzero`.
        indices = torch.from_numpy(np.flatnonzero(targets.bool().numpy()))
        return indices, targets.take(indices)
    assert positives is not None
    row_starts = num_classes * torch.arange(len(positives), device=positives.device)[:, None]
    indices = (row_starts + positives)[positives >= 0].unique()
    return indices, torch.ones_like(indices)


def sum_losses(
    logits: Tensor,
    indices: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    config: AsymmetricLossConfig,
) -> Tensor:
    """Return the sum of all elements' losses, for the result of `find_nonzero_targets`."""
    N = logits.shape[1]
    weight, pos_weight = (w if w is None else w.expand(N) for w in (weight, pos_weight))
    negative_sum, gathered = NegativeLoss.apply(
        logits[None],
        indices,
        -1.0,
        partial(_process_chunk, weight, config),
        lambda x: reference.compute_losses(x, x.new_zeros(()), weight, None, config),
    )
    weights = [w if w is None else w[indices % N] for w in (weight, pos_weight)]
    losses = reference.compute_losses(gathered, labels, weights[0], weights[1], config)
    return torch.cat([negative_sum, losses]).sum()


def _process_chunk(
    weight: Tensor | None,
    config: AsymmetricLossConfig,
    chunk: Tensor,
    columns: slice,
    needs_grad: bool,
) -> Tensor:
    """Sum the losses for targets of 0, and overwrite -logits in `chunk` with the derivatives."""
    one_minus_p = chunk.sigmoid_()
    pt = (one_minus_p + config.clip).clamp_(max=1)
    one_minus_pt = 1 - pt
    power = one_minus_pt.pow(config.gamma_neg - 1)
    if weight is not None:
        power *= weight[columns]
    is_clamped = pt < config.eps if config.clip < config.eps else None
    weighted_log = (pt if is_clamped is None else pt.clamp_(min=config.eps)).log().mul_(power)
    loss = -weighted_log.view(-1).dot(one_minus_pt.view(-1))
    if needs_grad:
        factor = one_minus_pt.mul_(power).div_(pt)
        if is_clamped is not None:
            factor.masked_fill_(is_clamped, 0)
        if not config.detach_focal_weight:
            factor.add_(weighted_log, alpha=-config.gamma_neg)
        one_minus_p.addcmul_(one_minus_p, one_minus_p, value=-1).mul_(factor)
    return loss
