"""D-FINE's losses on the distributions of box edges (Peng et al., arXiv:2410.13842).

All layers are computed together with static shapes, so the host does not synchronize.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlkernels.losses.box_targets import PaddedTargets
from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.boxes import compute_iou, replace_zeros
from mlkernels.utils.distributed import all_reduce_mean, average_normalizer

_TEMPERATURE = 5


def compute_distribution_losses(
    corners: Tensor,
    references: Tensor,
    boxes: Tensor,
    teacher_corners: Tensor,
    teacher_logits: Tensor,
    targets: PaddedTargets,
    match: Tensor,
    *,
    max_pair_count: int,
    normalize_by_pairs: bool,
    offset_bound: float,
    offset_scale: float,
    across_ranks: bool,
) -> tuple[Tensor, Tensor]:
    """Compute the fine-grained localization loss and the decoupled distillation focal loss.

    Args:
        corners: Logits [L, B, Q, 4 * bins] of the left, top, right and bottom edges' offsets.
        references: The cxcywh boxes [L, B, Q, 4] that the offsets refer to.
        boxes: The predicted boxes [L, B, Q, 4], whose IoU weights a matched query.
        teacher_corners: The last layer's `corners`, [B, Q, 4 * bins].
        teacher_logits: Class logits [B, Q, C], whose top score weights an unmatched query.
        targets: The padded targets.
        match: Each query's target or -1, [L, B, Q].
        max_pair_count: An upper bound on the matched queries of one image and layer.
        normalize_by_pairs: Divide the localization loss by the pair count, not the target count.
        offset_bound: The outermost bins are at twice this fraction of the reference's size.
        offset_scale: Offsets are in units of the reference's size divided by this.
        across_ranks: Average the normalizers over the default process group.

    Returns:
        The two losses, each [L].
    """
    dtype, (_, B, Q) = get_accumulator_dtype(corners), match.shape
    corners = corners.to(dtype).unflatten(3, (4, -1))
    images = torch.arange(B, device=match.device)[:, None]
    # An unmatched query gets an empty box, so that its IoU is 0.
    target_boxes = F.pad(targets.boxes.detach().to(dtype), (0, 0, 1, 0))[images, match + 1]
    iou = compute_iou(boxes.detach().to(dtype).movedim(3, 0), target_boxes.movedim(3, 0))
    is_matched = match >= 0

    pair_count = is_matched.sum((1, 2)).to(dtype)
    box_count = pair_count if normalize_by_pairs else targets.counts.sum().to(dtype)
    query_counts = torch.stack([pair_count, B * Q - pair_count])
    if across_ranks:
        box_count, query_counts = average_normalizer(box_count), all_reduce_mean(query_counts)

    queries = match.topk(min(max_pair_count, Q), sorted=False).indices  # Every matched query.
    layers = torch.arange(len(match), device=match.device)[:, None, None]
    index = layers, images, queries
    offsets = _compute_edge_offsets(
        references.detach()[index].to(dtype), target_boxes[index], abs(offset_scale)
    )
    selected = corners.gather(
        2, queries[..., None, None].expand(*queries.shape, *corners.shape[3:])
    )
    cross_entropy = _compute_two_hot_loss(selected, offsets, abs(offset_bound * offset_scale))
    localization = (cross_entropy.sum(3) * iou[index]).sum((1, 2)) / replace_zeros(box_count)

    teacher = teacher_corners.detach().to(dtype).unflatten(2, (4, -1))
    log_teacher = (teacher / _TEMPERATURE).log_softmax(3)
    log_ratio = (corners / _TEMPERATURE).log_softmax(4) - log_teacher
    divergence = log_ratio.mul_(log_teacher.exp()).sum((3, 4)) * -(_TEMPERATURE**2 / 4)
    confidence = teacher_logits.detach().amax(2).to(dtype).sigmoid()
    weights = torch.stack([iou, confidence * ~is_matched])
    # The means over matched and unmatched queries, each weighted by the root of its count.
    means = (weights * divergence).sum((2, 3)) / replace_zeros(query_counts)
    roots = query_counts.sqrt()
    return localization, (means * roots).sum(0) / replace_zeros(roots.sum(0))


def _compute_edge_offsets(references: Tensor, boxes: Tensor, scale: float) -> Tensor:
    """Return how far the four edges of `boxes` [..., 4] lie outside those of `references`."""
    shift, half_size = boxes[..., :2] - references[..., :2], boxes[..., 2:] / 2
    distances = torch.stack([half_size - shift, half_size + shift], -2)
    return (distances / (references[..., None, 2:] / scale + 1e-16)).flatten(-2) - scale / 2


def _compute_two_hot_loss(logits: Tensor, offsets: Tensor, bound: float) -> Tensor:
    """Return the cross-entropy of logits [..., bins] against the two bins around each offset."""
    half_count = logits.shape[-1] // 2
    steps = torch.arange(-half_count, half_count + 1, device=logits.device, dtype=offsets.dtype)
    magnitudes = (bound + 1) ** (steps.abs() / (half_count - 1)) - 1
    bin_values = steps.sign() * magnitudes.masked_fill(steps.abs() == half_count, 2 * bound)
    left = torch.bucketize(offsets, bin_values[1:-1], right=True)
    low, high = bin_values[left], bin_values[left + 1]
    right_weight = ((offsets - low) / (high - low)).clamp(0, 1)
    log_probs = logits.log_softmax(-1).gather(-1, torch.stack([left, left + 1], -1))
    left_log_prob, right_log_prob = log_probs.unbind(-1)
    return -torch.lerp(left_log_prob, right_log_prob, right_weight)
