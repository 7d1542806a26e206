"""`set_loss` in eager mode on the CPU, where reading the matches needs no synchronization.

Matched pairs are gathered and use the reference's formulas.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.cpu_negatives import NegativeLoss
from mlkernels.ops._set_loss import reference
from mlkernels.ops._set_loss.config import SetLossConfig
from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.boxes import compute_box_losses, compute_iou
from mlkernels.utils.torch_private import can_overwrite_saved_tensors

_LOG2_E = math.log2(math.e)  # `exp2` takes half the time of `exp`.
_MIN_PROBABILITY = 1e-30  # Above it, a float32 probability has full precision.


def compute_sums(
    logits: Tensor,
    boxes: Tensor,
    labels: Tensor,
    target_boxes: Tensor,
    match: Tensor,
    box_match: Tensor | None,
    config: SetLossConfig,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each layer's sums [L] of the classification, L1 and GIoU losses."""
    dtype, (_, B, Q, C) = get_accumulator_dtype(logits), logits.shape

    def gather_pairs(match: Tensor) -> tuple[tuple[Tensor, ...], Tensor, Tensor, Tensor]:
        index = (match >= 0).nonzero(as_tuple=True)
        slots = match[index].add_(index[1], alpha=labels.shape[1])
        expected = target_boxes.flatten(0, 1).index_select(0, slots).to(dtype).T.contiguous()
        return index, slots, boxes[index].to(dtype).T.contiguous(), expected

    (layers, images, queries), slots, predicted, expected = gather_pairs(match)
    if config.classification == "softmax":
        class_sum = reference.sum_softmax_losses(logits, labels, match, config, _LogProbs.apply)
    else:
        rows = queries.add(images, alpha=Q).add_(layers, alpha=B * Q)
        negative_sum, positive_logits = NegativeLoss.apply(
            logits,
            labels.take(slots).add_(rows, alpha=C),
            _LOG2_E,
            partial(_process_chunk, config),
            partial(reference.compute_negative_losses, config=config),
        )
        if not math.isfinite(sum(negative_sum.tolist())):  # exp overflowed, or a logit is NaN.
            inputs = logits, boxes, labels, target_boxes, match, box_match
            return reference.compute_sums(*inputs, config)
        iou = compute_iou(predicted.detach(), expected)
        positive = reference.compute_positive_losses(positive_logits, iou, config)
        class_sum = (config.negative_weight * negative_sum).index_add(0, layers, positive)

    if box_match is not None:
        (layers, _, _), _, predicted, expected = gather_pairs(box_match)
    zeros = 0 * boxes.detach().sum((1, 2, 3), dtype=dtype)  # NaN if any box is not finite.
    l1, giou_loss = compute_box_losses(predicted, expected)
    return class_sum, zeros.index_add(0, layers, l1), zeros.index_add(0, layers, giou_loss)


class _LogProbs(torch.autograd.Function):
    """`reference.gather_log_probs`, whose backward pass needs no exponential and no zero fill."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        probs = logits.softmax(3, dtype=get_accumulator_dtype(logits))
        ctx.save_for_backward(logits, probs, classes)
        selected = probs.gather(3, classes)
        if selected.numel() and not selected.min().item() >= _MIN_PROBABILITY:
            return reference.gather_log_probs(logits, classes)
        return selected.log_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, probs, classes = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the formula in the graph.
            probs = logits.softmax(3, dtype=probs.dtype)
        multiply = Tensor.mul_ if can_overwrite_saved_tensors(grad) else Tensor.mul
        return multiply(probs, -grad).scatter_add_(3, classes, grad).to(logits.dtype), None


def _process_chunk(config: SetLossConfig, chunk: Tensor, _: slice, needs_grad: bool) -> Tensor:
    """Sum `-p**gamma * log(1 - p)`, and overwrite the base-2 logits with its derivatives."""
    is_fast_power = config.gamma in (0, 1, 2, 3)  # For others, `pow` is five times slower.
    odds = chunk.exp2_() if is_fast_power else chunk.exp2()
    denominator = odds + 1
    cross_entropy = denominator.log()
    if not is_fast_power:
        focal_weight = chunk.sub(cross_entropy, alpha=_LOG2_E).mul_(config.gamma).exp2_()
    p = torch.div(odds, denominator, out=chunk)
    if is_fast_power:
        focal_weight = p**config.gamma
    if needs_grad:
        if not config.detach_focal_weight:
            p.addcdiv_(cross_entropy, denominator, value=config.gamma)
        p.mul_(focal_weight)
    return cross_entropy.view(-1).dot(focal_weight.view(-1))
