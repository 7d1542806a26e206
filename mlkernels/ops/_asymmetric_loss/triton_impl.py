"""The kernel of `asymmetric_loss`: logits [B, N], with dense targets or K class indices a row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mlkernels.backends.tuning import select_config
from mlkernels.ops._asymmetric_loss.config import MIN_FOCAL_BASE, AsymmetricLossConfig, get_divisor
from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.reduction import sum_partials
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv, get_maxnreg_options, next_power_of_2
from mlkernels.ops._common.triton_lib import (
    LOG2_E,
    Float,
    Int,
    Ptr,
    Tile,
    approximate_log2,
    unravel_program_id,
)

_MIN_FOCAL_BASE = tl.constexpr(MIN_FOCAL_BASE)


class KernelConfig(NamedTuple):
    """The elements in one program's tile, and its warps."""

    block_size: int
    num_warps: int


_CANDIDATES = (KernelConfig(1024, 4), KernelConfig(1024, 8), KernelConfig(2048, 8))


@triton.jit
def _clamp_min(x: Tile, minimum: Float) -> Tile:
    return tl.where(x < minimum, minimum, x)  # tl.maximum would not propagate NaN.


@triton.jit
def _load_targets(
    targets_ptr: Ptr, positives_ptr: Ptr, rows: Tile, cols: Tile, B: Int, N: Int, K: Int
) -> Tile:
    """Return the tile's targets, or 2 in a row that has a class index out of range."""
    if targets_ptr is not None:
        mask = (rows < B) & (cols < N)
        y = tl.load(targets_ptr + rows * N + cols, mask=mask, other=0).to(tl.float32)
    else:
        y = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
        for k in range(K):
            label = tl.load(positives_ptr + rows * K + k, mask=rows < B, other=-1)
            y = tl.maximum(y, tl.where((label < -1) | (label >= N), 2.0, cols == label))
    return y


@triton.jit(do_not_specialize=["B", "K"])
def asymmetric_loss_kernel(
    grad_loss_ptr: Ptr,
    logits_ptr: Ptr,
    targets_ptr: Ptr,
    positives_ptr: Ptr,
    weight_ptr: Ptr,
    pos_weight_ptr: Ptr,
    out_ptr: Ptr,
    weight_stride: Int,
    pos_weight_stride: Int,
    B: Int,
    N: Int,
    K: Int,
    scale: Float,
    gamma_neg: Float,
    gamma_pos: Float,
    clip: Float,
    eps: Float,
    smoothing: Float,
    DETACH_FOCAL_WEIGHT: tl.constexpr,
    IGNORE_INDEX: tl.constexpr,
    REDUCE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes a [BLOCK_M, BLOCK_N] tile, in the forward or the backward pass.

    `out` gets the losses or their sum if `grad_loss_ptr` is None, and else the logits' gradient.
    """
    _, pid_m, pid_n = unravel_program_id(tl.cdiv(B, BLOCK_M), tl.cdiv(N, BLOCK_N))
    rows = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = pid_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offsets, mask = rows * N + cols, (rows < B) & (cols < N)
    x = tl.load(logits_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    y = _load_targets(targets_ptr, positives_ptr, rows, cols, B, N, K)
    loss_mask = mask
    if IGNORE_INDEX is not None:
        loss_mask &= y != IGNORE_INDEX
    y = tl.where((y >= 0) & (y <= 1), y * (1 - smoothing) + smoothing / 2, float("nan"))
    positive_weight = y
    if pos_weight_ptr is not None:
        pos_weight = tl.load(pos_weight_ptr + cols * pos_weight_stride, mask=cols < N, other=0.0)
        positive_weight *= pos_weight.to(tl.float32)
    if weight_ptr is not None:
        scale *= tl.load(weight_ptr + cols * weight_stride, mask=cols < N, other=0.0).to(tl.float32)

    odds = tl.exp(-tl.abs(x))  # Both sigmoids from one exponential, without cancellation.
    sigmoid_abs = 1 / (1 + odds)
    p = tl.where(x < 0, odds, 1.0) * sigmoid_abs
    one_minus_p = tl.where(x < 0, 1.0, odds) * sigmoid_abs
    is_clipped = p <= clip
    p_negative = tl.where(is_clipped, 1.0, one_minus_p + clip)
    log2_likelihood = positive_weight * approximate_log2(_clamp_min(p, eps))
    log2_likelihood += (1 - y) * approximate_log2(_clamp_min(p_negative, eps))
    cross_entropy = log2_likelihood * (-1 / LOG2_E)
    one_minus_pt = y * one_minus_p + (1 - y) * tl.where(is_clipped, 0.0, p - clip)
    gamma = gamma_neg + (gamma_pos - gamma_neg) * y
    focal_weight = tl.exp2(gamma * approximate_log2(_clamp_min(one_minus_pt, _MIN_FOCAL_BASE)))

    if grad_loss_ptr is None:
        loss = tl.where(loss_mask, cross_entropy * focal_weight * scale, 0.0)
        if REDUCE:
            tl.store(out_ptr + tl.program_id(0), tl.sum(loss))
        else:
            tl.store(out_ptr + offsets, loss, mask=mask)
    else:
        grad_negative = tl.where(is_clipped, 0.0, (1 - y) * p * one_minus_p)
        grad_logits = tl.where(p_negative < eps, 0.0, grad_negative / p_negative)
        grad_logits -= tl.where(p < eps, 0.0, positive_weight * one_minus_p)
        if not DETACH_FOCAL_WEIGHT:
            grad_one_minus_pt = grad_negative - y * p * one_minus_p
            is_clamped = one_minus_pt < _MIN_FOCAL_BASE
            grad_log_focal = gamma * tl.where(is_clamped, 0.0, grad_one_minus_pt / one_minus_pt)
            grad_logits += cross_entropy * grad_log_focal
        if REDUCE:
            grad_loss = tl.load(grad_loss_ptr)
        else:
            grad_loss = tl.load(grad_loss_ptr + offsets, mask=mask, other=0.0)
        grad_logits = tl.where(loss_mask, grad_logits * focal_weight * scale * grad_loss, 0.0)
        tl.store(out_ptr + offsets, grad_logits, mask=mask)


def forward(*arguments: Any) -> Launches:
    """Plan the forward pass. The arguments are those of `op.forward`, then its output."""
    yield from _plan_pass(None, *arguments)


def backward(grad_loss: TensorSpec, *arguments: Any) -> Launches:
    """Plan the backward pass. The arguments are those of `op.backward`, then its output."""
    yield from _plan_pass(grad_loss, *arguments)


def _plan_pass(
    grad_loss: TensorSpec | None,
    logits: TensorSpec,
    targets: TensorSpec | None,
    positives: TensorSpec | None,
    weight: TensorSpec | None,
    pos_weight: TensorSpec | None,
    *arguments: Any,
) -> Launches:
    config, out = AsymmetricLossConfig(*arguments[:-1]), arguments[-1]
    B, N = logits.shape
    block_size, num_warps = select_config("asymmetric_loss_kernel", logits, (B, N), _CANDIDATES)
    if positives is None and weight is None and pos_weight is None:
        B, N = 1, B * N  # Nothing depends on the column, and a single row is aligned for any N.
    block_n = min(next_power_of_2(N), block_size)
    block_m = block_size // block_n
    program_count = cdiv(B, block_m) * cdiv(N, block_n)
    has_partials = grad_loss is None and config.reduction != "none"
    destination = logits.new_workspace(program_count) if has_partials else out
    yield KernelLaunch(
        asymmetric_loss_kernel,
        program_count,
        grad_loss,
        logits,
        targets,
        positives,
        weight,
        pos_weight,
        destination,
        *(int(w is not None and w.numel() > 1) for w in (weight, pos_weight)),
        B=B,
        N=N,
        K=0 if positives is None else positives.shape[1],
        scale=1 / get_divisor(config.reduction, logits),
        gamma_neg=config.gamma_neg,
        gamma_pos=config.gamma_pos,
        clip=config.clip,
        eps=config.eps,
        smoothing=config.smoothing,
        DETACH_FOCAL_WEIGHT=config.detach_focal_weight,
        IGNORE_INDEX=config.ignore_index,
        REDUCE=config.reduction != "none",
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=num_warps,
        **get_maxnreg_options(logits, 168),
    )
    if has_partials:
        yield from sum_partials(out, destination)
