"""The kernel of `matching_cost`."""

from typing import Any

import triton
import triton.language as tl

from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv, get_block_size, get_maxnreg_options, get_stride_unit
from mlkernels.ops._common.triton_lib import Float, Int, Ptr, unravel_program_id
from mlkernels.ops._detection.triton_lib import (
    compute_box_losses,
    compute_lse,
    compute_sigmoids,
    load_boxes,
)
from mlkernels.ops._matching_cost.config import LOG_EPS, MatchingCostConfig

_BLOCK_Q = 32
_BLOCK_M = 8
_MAX_BLOCK_C = 32
_LOG_EPS = tl.constexpr(LOG_EPS)


# M, and with denoising queries the strides, change from batch to batch.
@triton.jit(
    do_not_specialize=[
        "logits_stride_l",
        "logits_stride_b",
        "boxes_stride_l",
        "boxes_stride_b",
        "L",
        "G",
        "Q",
        "M",
    ]
)
def matching_cost_fwd_kernel(
    logits_ptr: Ptr,
    boxes_ptr: Ptr,
    labels_ptr: Ptr,
    target_boxes_ptr: Ptr,
    counts_ptr: Ptr,
    cost_ptr: Ptr,
    logits_stride_l: Int,
    logits_stride_b: Int,
    logits_stride_q: Int,
    boxes_stride_l: Int,
    boxes_stride_b: Int,
    boxes_stride_q: Int,
    L: Int,
    G: Int,
    Q: Int,
    M: Int,
    C: tl.constexpr,
    class_cost: Float,
    l1_cost: Float,
    giou_cost: Float,
    alpha: Float,
    gamma: Float,
    USE_SOFTMAX: tl.constexpr,
    LOGITS_UNIT: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program computes BLOCK_Q queries of one matrix. A label out of range has a NaN cost.

    logits [L, B, G * Q, C], boxes [L, B, G * Q, 4], labels [B, M], cost [B, L, G, M, Q].
    """
    batch_idx, matrix_idx, pid_q = unravel_program_id(L * G, tl.cdiv(Q, BLOCK_Q))
    layer_idx = matrix_idx // G
    offsets_q = pid_q * BLOCK_Q + tl.arange(0, BLOCK_Q)
    query_mask = offsets_q < Q
    queries = matrix_idx % G * Q + offsets_q
    logits_ptr += (layer_idx * logits_stride_l + batch_idx * logits_stride_b) * LOGITS_UNIT
    boxes_ptr += layer_idx * boxes_stride_l + batch_idx * boxes_stride_b
    cost_ptr += (batch_idx * L * G + matrix_idx) * M * Q

    row_ptrs = logits_ptr + queries * logits_stride_q * LOGITS_UNIT
    boxes = load_boxes(boxes_ptr + queries[None, :] * boxes_stride_q, query_mask[None, :])
    count = tl.minimum(tl.load(counts_ptr + batch_idx), M)
    if USE_SOFTMAX:
        lse = compute_lse(row_ptrs, query_mask, C, BLOCK_C)

    for start in range(0, M, BLOCK_M):
        slots = start + tl.arange(0, BLOCK_M)[:, None].to(tl.int64)
        target_mask = slots < count
        labels = tl.load(labels_ptr + batch_idx * M + slots, mask=target_mask, other=0).to(tl.int64)
        target_boxes = load_boxes(target_boxes_ptr + (batch_idx * M + slots) * 4, target_mask)
        logit_mask = target_mask & (labels >= 0) & (labels < C) & query_mask[None, :]
        x = tl.load(row_ptrs[None, :] + labels, mask=logit_mask, other=float("nan")).to(tl.float32)
        if USE_SOFTMAX:
            class_term = -tl.exp(x - lse[None, :])
        else:
            p, one_minus_p, positive_ce, negative_ce = compute_sigmoids(x)
            positive = alpha * tl.exp(-gamma * negative_ce) * tl.log(p + _LOG_EPS)
            negative = (1 - alpha) * tl.exp(-gamma * positive_ce) * tl.log(one_minus_p + _LOG_EPS)
            class_term = negative - positive
        l1, giou_loss = compute_box_losses(boxes, target_boxes)
        cost = class_cost * class_term + l1_cost * l1 + giou_cost * giou_loss
        tl.store(
            cost_ptr + slots * Q + offsets_q[None, :],
            tl.where(target_mask, cost, 0.0),
            mask=(slots < M) & query_mask[None, :],
        )


def forward(
    logits: TensorSpec,
    boxes: TensorSpec,
    labels: TensorSpec,
    target_boxes: TensorSpec,
    counts: TensorSpec,
    *arguments: Any,
) -> Launches:
    """Plan the launch. `arguments` are the fields of `MatchingCostConfig`, then the output."""
    config, cost = MatchingCostConfig(*arguments[:-1]), arguments[-1]
    (B, L, G, M, Q), C = cost.shape, logits.shape[3]
    logits_unit = get_stride_unit(*logits.stride()[:3])
    yield KernelLaunch(
        matching_cost_fwd_kernel,
        B * L * G * cdiv(Q, _BLOCK_Q) if M else 0,
        logits,
        boxes,
        labels,
        target_boxes,
        counts,
        cost,
        *(stride // logits_unit for stride in logits.stride()[:3]),
        *boxes.stride()[:3],
        L=L,
        G=G,
        Q=Q,
        M=M,
        C=C,
        class_cost=config.class_cost,
        l1_cost=config.l1_cost,
        giou_cost=config.giou_cost,
        alpha=config.alpha,
        gamma=config.gamma,
        USE_SOFTMAX=config.use_softmax,
        LOGITS_UNIT=logits_unit,
        BLOCK_Q=_BLOCK_Q,
        BLOCK_M=_BLOCK_M,
        BLOCK_C=get_block_size(C, _MAX_BLOCK_C),
        **get_maxnreg_options(logits, 168),
    )
