"""Kernels of `set_loss`.

logits [L, B, Q, C], boxes [L, B, Q, 4], labels [B, M], target_boxes [B, M, 4], match and box_match
[L, B, Q], normalizers [L, 2], terms [L, 4]. An index that is out of range is never dereferenced.
"""

import triton
import triton.language as tl

from mlkernels.ops._common.triton_lib import Float, Int, Ptr, Tile, unravel_program_id
from mlkernels.ops._detection.triton_lib import (
    compute_areas,
    compute_box_losses,
    compute_lse,
    compute_overlap,
    compute_sigmoids,
    load_boxes,
    replace_zeros,
)
from mlkernels.ops._detection.validation import MAX_COORDINATE, MIN_CENTER
from mlkernels.ops._set_loss.config import MIN_IOU_AWARE_TARGET

_MAX_COORDINATE = tl.constexpr(MAX_COORDINATE)
_MIN_CENTER = tl.constexpr(MIN_CENTER)
_MIN_IOU_AWARE_TARGET = tl.constexpr(MIN_IOU_AWARE_TARGET)

# These change from batch to batch with the number of targets, and must not cause recompilation.
_MATCH_SIZES = [
    "B",
    "Q",
    "M",
    "match_stride_l",
    "match_stride_b",
    "box_match_stride_l",
    "box_match_stride_b",
]
_SIZES = [*_MATCH_SIZES, "logits_stride_l", "logits_stride_b", "boxes_stride_l", "boxes_stride_b"]


@triton.jit
def _count_pairs(
    match_ptr: Ptr,
    match_stride_b: Int,
    counts_ptr: Ptr,
    B: Int,
    Q: Int,
    BLOCK_B: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Return the number of pairs in one layer's match, and 1 if an index is out of range."""
    pair_counts = tl.zeros([BLOCK_B, BLOCK_SIZE], tl.int32)
    errors = tl.zeros([BLOCK_B, BLOCK_SIZE], tl.int32)
    for start_b in range(0, B, BLOCK_B):
        images = start_b + tl.arange(0, BLOCK_B)[:, None].to(tl.int64)
        counts = tl.load(counts_ptr + images, mask=images < B, other=0).to(tl.int64)
        for start in range(0, Q, BLOCK_SIZE):
            queries = start + tl.arange(0, BLOCK_SIZE)[None, :]
            mask = (images < B) & (queries < Q)
            match = tl.load(match_ptr + images * match_stride_b + queries, mask=mask, other=-1)
            pair_counts += (match >= 0).to(tl.int32)
            errors |= ((match < -1) | (match >= counts)).to(tl.int32)
    return tl.sum(pair_counts).to(tl.float32), tl.max(errors)


@triton.jit
def _count_targets(
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    counts_ptr: Ptr,
    B: Int,
    M: Int,
    class_count: Int,
    BLOCK_B: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tuple:
    """Return the number of targets, and 1 if a count, label or coordinate is out of range."""
    target_counts = tl.zeros([BLOCK_B, 1], tl.int64)
    errors = tl.zeros([BLOCK_B, BLOCK_SIZE], tl.int32)
    for start_b in range(0, B, BLOCK_B):
        images = start_b + tl.arange(0, BLOCK_B)[:, None].to(tl.int64)
        counts = tl.load(counts_ptr + images, mask=images < B, other=0).to(tl.int64)
        target_counts += counts
        errors |= ((counts < 0) | (counts > M)).to(tl.int32)
        for start in range(0, 4 * M, BLOCK_SIZE):  # One lane for each coordinate.
            offsets = start + tl.arange(0, BLOCK_SIZE)[None, :]
            mask = offsets // 4 < tl.minimum(counts, M)
            labels = tl.load(labels_ptr + images * M + offsets // 4, mask=mask, other=0)
            x = tl.load(target_boxes_ptr + images * M * 4 + offsets, mask=mask, other=0)
            labels, x = labels.to(tl.int64), x.to(tl.float32)
            is_valid = (x >= tl.where(offsets % 4 < 2, _MIN_CENTER, 0)) & (x <= _MAX_COORDINATE)
            is_valid &= (labels >= 0) & (labels < class_count)
            errors |= (mask & ~is_valid).to(tl.int32)
    return tl.sum(target_counts).to(tl.float32), tl.max(errors)


@triton.jit(do_not_specialize=[*_MATCH_SIZES, "L", "class_count"])
def set_loss_normalizers_kernel(
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    counts_ptr: Ptr,
    match_ptr: Ptr,
    box_match_ptr: Ptr,
    normalizers_ptr: Ptr,
    is_valid_ptr: Ptr,
    match_stride_l: Int,
    match_stride_b: Int,
    box_match_stride_l: Int,
    box_match_stride_b: Int,
    L: Int,
    B: Int,
    Q: Int,
    M: Int,
    class_count: Int,
    groups: Int,
    no_object_weight: Float,
    BLOCK_B: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A single program computes all normalizers, and checks the targets and matches."""
    target_count, error = _count_targets(
        labels_ptr, target_boxes_ptr, counts_ptr, B, M, class_count, BLOCK_B, BLOCK_SIZE
    )
    for layer_idx in range(L):
        pair_count, match_error = _count_pairs(
            match_ptr, match_stride_b, counts_ptr, B, Q, BLOCK_B, BLOCK_SIZE
        )
        error |= match_error
        match_ptr += match_stride_l
        box_count = pair_count
        if groups is not None:
            box_count = target_count * groups
        class_normalizer = box_count
        if no_object_weight is not None:
            class_normalizer = pair_count + no_object_weight * (B.to(tl.float32) * Q - pair_count)
        if box_match_ptr is not None:
            box_count, match_error = _count_pairs(
                box_match_ptr + box_match_stride_l.to(tl.int64) * layer_idx,
                box_match_stride_b,
                counts_ptr,
                B,
                Q,
                BLOCK_B,
                BLOCK_SIZE,
            )
            error |= match_error
        tl.store(normalizers_ptr + 2 * layer_idx, class_normalizer)
        tl.store(normalizers_ptr + 2 * layer_idx + 1, box_count)
    tl.store(is_valid_ptr, 1 - error)


@triton.jit
def _load_matched_boxes(
    match_ptrs: Ptr, target_boxes_ptr: Ptr, query_mask: Tile, M: Int
) -> tl.tuple:
    """Return each query's slot, whether it is matched, and its target box."""
    slots = tl.load(match_ptrs, mask=query_mask, other=-1)
    is_matched = (slots >= 0) & (slots < M)
    return slots, is_matched, load_boxes(target_boxes_ptr + slots * 4, is_matched)


@triton.jit
def _load_class_targets(
    match_ptrs: Ptr,
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    boxes: tl.tuple,
    query_mask: Tile,
    M: Int,
    C: Int,
) -> tl.tuple:
    """Return each query's label, or -1 if it is unmatched, and the IoU with its target."""
    slots, is_matched, target_boxes = _load_matched_boxes(
        match_ptrs, target_boxes_ptr, query_mask, M
    )
    labels = tl.load(labels_ptr + slots, mask=is_matched, other=0).to(tl.int32)
    intersection, union, _ = compute_areas(boxes, target_boxes)
    return tl.where(is_matched & (labels < C), labels, -1), intersection / replace_zeros(union)


@triton.jit
def _pow(base: Tile, exponent: Float) -> Tile:
    """`base**exponent` for arguments that are not negative, with 0**0 = 1."""
    log_base = tl.log2(tl.where(base > 0, base, 1.0))
    return tl.exp2(exponent * tl.where(base > 0, log_base, -1e30))


@triton.jit
def _compute_positive_loss(
    x: Tile, iou: Tile, alpha: Float, gamma: Float, CLASSIFICATION: tl.constexpr
) -> tl.tuple:
    """Return a positive's sigmoid loss, and its derivative with respect to the logit `x`."""
    p, one_minus_p, positive_ce, negative_ce = compute_sigmoids(x)
    if CLASSIFICATION == "focal":
        weight = alpha * tl.exp(-gamma * negative_ce)
        loss = weight * positive_ce
        derivative = -weight * (one_minus_p + gamma * p * positive_ce)
    else:
        if CLASSIFICATION == "varifocal":
            target = iou
        elif CLASSIFICATION == "matchability":
            target = _pow(iou, gamma)
        else:
            target = tl.exp(-alpha * positive_ce) * _pow(iou, 1 - alpha)
            target = tl.maximum(target, _MIN_IOU_AWARE_TARGET)
        loss = target * positive_ce + (1 - target) * negative_ce
        derivative = p - target
        if CLASSIFICATION == "varifocal":
            loss *= iou
            derivative *= iou
    return loss, derivative


@triton.jit(do_not_specialize=[*_SIZES, "L"])
def set_loss_fwd_kernel(
    partials_ptr: Ptr,
    L: Int,
    logits_ptr: Ptr,
    boxes_ptr: Ptr,
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    match_ptr: Ptr,
    box_match_ptr: Ptr,
    normalizers_ptr: Ptr,
    logits_stride_l: Int,
    logits_stride_b: Int,
    logits_stride_q: Int,
    boxes_stride_l: Int,
    boxes_stride_b: Int,
    boxes_stride_q: Int,
    match_stride_l: Int,
    match_stride_b: Int,
    box_match_stride_l: Int,
    box_match_stride_b: Int,
    B: Int,
    Q: Int,
    M: Int,
    C: tl.constexpr,
    class_weight: Float,
    l1_weight: Float,
    giou_weight: Float,
    negative_weight: Float,
    alpha: Float,
    gamma: Float,
    CLASSIFICATION: tl.constexpr,
    LOGITS_UNIT: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program writes the four terms of BLOCK_Q queries of one image and layer."""
    layer_idx, batch_idx, pid_q = unravel_program_id(B, tl.cdiv(Q, BLOCK_Q))
    queries = pid_q.to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    query_mask = queries < Q
    logits_ptr += (layer_idx * logits_stride_l + batch_idx * logits_stride_b) * LOGITS_UNIT
    boxes_ptr += layer_idx * boxes_stride_l + batch_idx * boxes_stride_b
    match_ptr += layer_idx * match_stride_l + batch_idx * match_stride_b
    box_match_ptr += layer_idx * box_match_stride_l + batch_idx * box_match_stride_b
    target_boxes_ptr += batch_idx * M * 4
    row_ptrs = logits_ptr + queries * logits_stride_q * LOGITS_UNIT
    boxes = load_boxes(boxes_ptr + queries * boxes_stride_q, query_mask)
    labels, iou = _load_class_targets(
        match_ptr + queries, labels_ptr + batch_idx * M, target_boxes_ptr, boxes, query_mask, M, C
    )

    if CLASSIFICATION == "softmax":
        x = tl.load(row_ptrs + tl.where(labels < 0, C - 1, labels), mask=query_mask, other=0.0)
        cross_entropy = compute_lse(row_ptrs, query_mask, C, BLOCK_C) - x.to(tl.float32)
        class_losses = cross_entropy * tl.where(labels < 0, negative_weight, 1.0)
    else:
        acc = tl.zeros([BLOCK_Q, BLOCK_C], tl.float32)
        for start in range(0, C, BLOCK_C):
            classes = start + tl.arange(0, BLOCK_C)[None, :]
            mask = query_mask[:, None] & (classes < C)
            tile = tl.load(row_ptrs[:, None] + classes, mask=mask, other=0.0).to(tl.float32)
            _p, _one_minus_p, positive_ce, negative_ce = compute_sigmoids(tile)
            losses = tl.exp(-gamma * positive_ce) * negative_ce
            acc += tl.where(mask & (classes != labels[:, None]), losses, 0.0)
        x = tl.load(row_ptrs + labels, mask=labels >= 0, other=0.0).to(tl.float32)
        positive, _derivative = _compute_positive_loss(x, iou, alpha, gamma, CLASSIFICATION)
        class_losses = negative_weight * tl.sum(acc, 1) + tl.where(labels >= 0, positive, 0.0)
    class_loss = tl.sum(tl.where(query_mask, class_losses, 0.0))
    class_loss /= replace_zeros(tl.load(normalizers_ptr + 2 * layer_idx))

    _slots, is_matched, target_boxes = _load_matched_boxes(
        box_match_ptr + queries, target_boxes_ptr, query_mask, M
    )
    l1_losses, giou_losses = compute_box_losses(boxes, target_boxes)
    box_count = replace_zeros(tl.load(normalizers_ptr + 2 * layer_idx + 1))
    # Multiplying by the mask makes the loss NaN if an unmatched box is not finite.
    l1_loss = tl.sum(l1_losses * is_matched.to(tl.float32)) / box_count
    giou_loss = tl.sum(tl.where(is_matched, giou_losses, 0.0)) / box_count

    loss = class_weight * class_loss + l1_weight * l1_loss + giou_weight * giou_loss
    partials_ptr += ((batch_idx * tl.cdiv(Q, BLOCK_Q) + pid_q) * L + layer_idx) * 4
    tl.store(partials_ptr, loss)
    tl.store(partials_ptr + 1, class_loss)
    tl.store(partials_ptr + 2, l1_loss)
    tl.store(partials_ptr + 3, giou_loss)


@triton.jit
def _sign(x: Tile) -> Tile:
    return (x > 0).to(tl.float32) - (x < 0).to(tl.float32)


@triton.jit
def _compute_axis_gradients(
    boxes: tl.tuple, targets: tl.tuple, grad_areas: tl.tuple, grad_l1: Float, AXIS: tl.constexpr
) -> tl.tuple:
    """Return the gradients of the boxes' center and size along one axis (0 is x, 1 is y)."""
    grad_intersection, grad_area, grad_hull = grad_areas
    center, size, other_size = boxes[AXIS], boxes[2 + AXIS], boxes[3 - AXIS]
    target_center, target_size = targets[AXIS], targets[2 + AXIS]
    overlap = compute_overlap(center, size, target_center, target_size)
    other_overlap = compute_overlap(
        boxes[1 - AXIS], other_size, targets[1 - AXIS], targets[3 - AXIS]
    )
    grad_hull_size = grad_hull * (other_size + targets[3 - AXIS] - other_overlap)
    grad_overlap = grad_intersection * tl.where(overlap >= 0, tl.maximum(other_overlap, 0.0), 0.0)
    grad_overlap -= grad_hull_size
    # 1 where the predicted edge bounds the overlap, and 0.5 for a tie, as in `torch.maximum`.
    high = 0.5 + 0.5 * _sign((target_center + 0.5 * target_size) - (center + 0.5 * size))
    low = 0.5 + 0.5 * _sign((center - 0.5 * size) - (target_center - 0.5 * target_size))
    grad_center = grad_overlap * (high - low) + grad_l1 * _sign(center - target_center)
    grad_size = grad_overlap * 0.5 * (high + low) + grad_area * other_size + grad_hull_size
    return grad_center, grad_size + grad_l1 * _sign(size - target_size)


@triton.jit(do_not_specialize=[*_SIZES, "grad_terms_stride"])
def set_loss_bwd_kernel(
    grad_terms_ptr: Ptr,
    grad_logits_ptr: Ptr,
    grad_boxes_ptr: Ptr,
    grad_terms_stride: Int,
    logits_ptr: Ptr,
    boxes_ptr: Ptr,
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    match_ptr: Ptr,
    box_match_ptr: Ptr,
    normalizers_ptr: Ptr,
    logits_stride_l: Int,
    logits_stride_b: Int,
    logits_stride_q: Int,
    boxes_stride_l: Int,
    boxes_stride_b: Int,
    boxes_stride_q: Int,
    match_stride_l: Int,
    match_stride_b: Int,
    box_match_stride_l: Int,
    box_match_stride_b: Int,
    B: Int,
    Q: Int,
    M: Int,
    C: tl.constexpr,
    class_weight: Float,
    l1_weight: Float,
    giou_weight: Float,
    negative_weight: Float,
    alpha: Float,
    gamma: Float,
    CLASSIFICATION: tl.constexpr,
    LOGITS_UNIT: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program writes the logit and box gradients of BLOCK_Q queries of one image and layer."""
    layer_idx, batch_idx, pid_q = unravel_program_id(B, tl.cdiv(Q, BLOCK_Q))
    queries = pid_q.to(tl.int64) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    query_mask = queries < Q
    logits_ptr += (layer_idx * logits_stride_l + batch_idx * logits_stride_b) * LOGITS_UNIT
    boxes_ptr += layer_idx * boxes_stride_l + batch_idx * boxes_stride_b
    match_ptr += layer_idx * match_stride_l + batch_idx * match_stride_b
    box_match_ptr += layer_idx * box_match_stride_l + batch_idx * box_match_stride_b
    target_boxes_ptr += batch_idx * M * 4
    row_ptrs = logits_ptr + queries * logits_stride_q * LOGITS_UNIT
    boxes = load_boxes(boxes_ptr + queries * boxes_stride_q, query_mask)
    labels, iou = _load_class_targets(
        match_ptr + queries, labels_ptr + batch_idx * M, target_boxes_ptr, boxes, query_mask, M, C
    )
    rows = (layer_idx * B + batch_idx) * Q + queries

    grad_terms_ptr += layer_idx * grad_terms_stride
    grad_loss = tl.load(grad_terms_ptr)
    class_normalizer = replace_zeros(tl.load(normalizers_ptr + 2 * layer_idx))
    box_count = replace_zeros(tl.load(normalizers_ptr + 2 * layer_idx + 1))
    grad_class = (class_weight * grad_loss + tl.load(grad_terms_ptr + 1)) / class_normalizer
    grad_l1 = (l1_weight * grad_loss + tl.load(grad_terms_ptr + 2)) / box_count
    grad_giou = (giou_weight * grad_loss + tl.load(grad_terms_ptr + 3)) / box_count

    if CLASSIFICATION == "softmax":
        lse = compute_lse(row_ptrs, query_mask, C, BLOCK_C)
        row_weights = tl.where(labels < 0, negative_weight, 1.0)
        labels = tl.where(labels < 0, C - 1, labels)
    else:
        x = tl.load(row_ptrs + labels, mask=labels >= 0, other=0.0).to(tl.float32)
        _loss, positive = _compute_positive_loss(x, iou, alpha, gamma, CLASSIFICATION)
    for start in range(0, C, BLOCK_C):
        classes = start + tl.arange(0, BLOCK_C)[None, :]
        mask = query_mask[:, None] & (classes < C)
        tile = tl.load(row_ptrs[:, None] + classes, mask=mask, other=0.0).to(tl.float32)
        is_label = classes == labels[:, None]
        if CLASSIFICATION == "softmax":
            grad = (tl.exp(tile - lse[:, None]) - is_label.to(tl.float32)) * row_weights[:, None]
        else:
            grad, one_minus_p, positive_ce, negative_ce = compute_sigmoids(tile)
            if CLASSIFICATION == "focal" or CLASSIFICATION == "iou_aware":
                grad += gamma * one_minus_p * negative_ce  # The focal weight is not detached.
            grad *= negative_weight * tl.exp(-gamma * positive_ce)
            grad = tl.where(is_label, positive[:, None], grad)
        tl.store(grad_logits_ptr + rows[:, None] * C + classes, grad * grad_class, mask=mask)

    # giou_loss = 2 - intersection / union - union / hull, and union = both areas - intersection.
    _slots, is_matched, target_boxes = _load_matched_boxes(
        box_match_ptr + queries, target_boxes_ptr, query_mask, M
    )
    intersection, union, hull = compute_areas(boxes, target_boxes)
    inverse_union, inverse_hull = 1 / replace_zeros(union), 1 / replace_zeros(hull)
    grad_area = grad_giou * (intersection * inverse_union * inverse_union - inverse_hull)
    grad_hull = grad_giou * union * inverse_hull * inverse_hull
    grad_areas = -grad_giou * inverse_union - grad_area, grad_area, grad_hull
    for axis in tl.static_range(2):
        grad_center, grad_size = _compute_axis_gradients(
            boxes, target_boxes, grad_areas, grad_l1, axis
        )
        grad_ptrs = grad_boxes_ptr + rows * 4 + axis
        tl.store(grad_ptrs, tl.where(is_matched, grad_center, 0.0), mask=query_mask)
        tl.store(grad_ptrs + 2, tl.where(is_matched, grad_size, 0.0), mask=query_mask)
