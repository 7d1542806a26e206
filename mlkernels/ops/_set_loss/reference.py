"""`set_loss` in plain PyTorch, with static shapes. The targets' padding must be zeros."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mlkernels.ops._set_loss.config import MIN_IOU_AWARE_TARGET, SetLossConfig
from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.boxes import compute_box_losses, compute_iou, replace_zeros


def compute_normalizers(
    counts: Tensor,
    match: Tensor,
    box_match: Tensor | None,
    groups: int | None,
    no_object_weight: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return the class and box normalizers [L, 2]. `no_object_weight` is None for sigmoid terms."""
    pair_count = (match >= 0).sum((1, 2)).to(dtype)
    box_count = pair_count if groups is None else (groups * counts.sum()).to(dtype)
    class_normalizer = box_count
    if no_object_weight is not None:
        unmatched_count = match.shape[1] * match.shape[2] - pair_count
        class_normalizer = pair_count + no_object_weight * unmatched_count
    if box_match is not None:
        box_count = (box_match >= 0).sum((1, 2)).to(dtype)
    return torch.stack([t.expand_as(pair_count) for t in (class_normalizer, box_count)], 1)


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
    dtype = get_accumulator_dtype(logits)
    boxes, target_boxes = boxes.to(dtype).movedim(3, 0), target_boxes.to(dtype).movedim(2, 0)
    images = torch.arange(match.shape[1], device=match.device)[:, None]
    if config.classification == "softmax":
        class_sum = sum_softmax_losses(logits, labels, match, config, gather_log_probs)
    else:
        x, slots = logits.to(dtype), match.clamp(min=0)
        classes = labels[images, slots][..., None]
        iou = compute_iou(boxes.detach(), target_boxes[:, images, slots])
        positive = compute_positive_losses(x.gather(3, classes).squeeze(3), iou, config)
        is_positive = torch.arange(x.shape[3], device=x.device) == classes
        is_positive = is_positive & (match >= 0)[..., None]
        negative = config.negative_weight * compute_negative_losses(x, config)
        losses = torch.where(is_positive, positive[..., None], negative)
        class_sum = losses.sum((1, 2, 3))

    # Unmatched queries read slot 0 and are multiplied by zero, which propagates NaN.
    box_match = match if box_match is None else box_match
    l1, giou_loss = compute_box_losses(boxes, target_boxes[:, images, box_match.clamp(min=0)])
    is_matched = box_match >= 0
    return class_sum, (l1 * is_matched).sum((1, 2)), (giou_loss * is_matched).sum((1, 2))


def normalize_sums(
    sums: tuple[Tensor, Tensor, Tensor], normalizers: Tensor, config: SetLossConfig
) -> Tensor:
    """Return the result of `set_loss`, [L, 4]."""
    class_normalizer, box_count = replace_zeros(normalizers).unbind(1)
    class_loss, l1, giou_loss = sums[0] / class_normalizer, sums[1] / box_count, sums[2] / box_count
    loss = (config.class_weight * class_loss).add(l1, alpha=config.l1_weight)
    return torch.stack(
        [loss.add(giou_loss, alpha=config.giou_weight), class_loss, l1, giou_loss], 1
    )


def sum_softmax_losses(
    logits: Tensor,
    labels: Tensor,
    match: Tensor,
    config: SetLossConfig,
    gather: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Return each layer's weighted sum [L] of cross-entropies. The last class is "no object".

    `gather` is `gather_log_probs`, or a faster equivalent.
    """
    is_matched = match >= 0
    classes = labels.expand(match.shape[0], -1, -1).gather(2, match.clamp(min=0))
    classes = torch.where(is_matched, classes, logits.shape[3] - 1)
    log_probs = gather(logits, classes.unsqueeze(3))
    weights = torch.full_like(log_probs, -config.no_object_weight)
    return (log_probs * weights.masked_fill(is_matched.unsqueeze(3), -1)).sum((1, 2, 3))


def gather_log_probs(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the log-softmax of `logits` [L, B, Q, C] at `classes` [L, B, Q, 1]."""
    return logits.log_softmax(3, dtype=get_accumulator_dtype(logits)).gather(3, classes)


def compute_negative_losses(x: Tensor, config: SetLossConfig) -> Tensor:
    """Return the sigmoid loss of each logit as a negative, without `config.negative_weight`."""
    focal_weight = (config.gamma * F.logsigmoid(x)).exp()
    if config.detach_focal_weight:
        focal_weight = focal_weight.detach()
    return -focal_weight * F.logsigmoid(-x)


def compute_positive_losses(x: Tensor, iou: Tensor, config: SetLossConfig) -> Tensor:
    """Return the sigmoid loss of each logit as a positive whose box has the given IoU."""
    log_p, log_one_minus_p = F.logsigmoid(x), F.logsigmoid(-x)
    if config.classification == "focal":
        return -config.alpha * (config.gamma * log_one_minus_p).exp() * log_p
    if config.classification == "varifocal":
        return -iou * torch.lerp(log_one_minus_p, log_p, iou)
    if config.classification == "matchability":
        return -torch.lerp(log_one_minus_p, log_p, iou**config.gamma)
    target = (config.alpha * log_p.detach()).exp() * iou ** (1 - config.alpha)
    return -torch.lerp(log_one_minus_p, log_p, target.clamp(min=MIN_IOU_AWARE_TARGET))
