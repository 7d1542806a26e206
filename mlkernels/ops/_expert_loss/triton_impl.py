"""Kernels of `expert_loss`, for logits [B, E, N]. A row is one expert's logits for one sample.

`stats` is float32 [1 + 3 * B, E]. Its first row holds each expert's sample count. Three rows per
sample follow: the weighted loss, the target weight and the logsumexp.
"""

import triton
import triton.language as tl

from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv, get_block_size, get_maxnreg_options, next_power_of_2
from mlkernels.ops._common.triton_lib import Int, Ptr, unravel_program_id
from mlkernels.ops._expert_loss import reference

_MIN_SAMPLE_COUNT = tl.constexpr(reference.MIN_SAMPLE_COUNT)


@triton.jit
def _get_start(expert_idx: Int, STARTS: tl.constexpr) -> Int:
    start = tl.zeros((), tl.int32)
    for e in tl.static_range(len(STARTS)):
        start = tl.where(expert_idx == e, STARTS[e], start)
    return start


@triton.jit
def expert_loss_fwd_kernel(
    logits_ptr: Ptr,
    targets_ptr: Ptr,
    stats_ptr: Ptr,
    N: tl.constexpr,
    STARTS: tl.constexpr,
    HAS_SOFT_TARGETS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program reduces one row. With class ids, it skips a row whose class is not covered."""
    E: tl.constexpr = len(STARTS)
    batch_idx, expert_idx, _ = unravel_program_id(E, 1)
    start = _get_start(expert_idx, STARTS)
    logits_ptr += (batch_idx * E + expert_idx) * N
    if HAS_SOFT_TARGETS:
        end = N
    else:
        label = tl.load(targets_ptr + batch_idx)
        end = tl.where(label >= start, N, 0)

    row_max = tl.full((), -3.0e38, tl.float32)  # Finite, so that a block of -inf gives no NaN.
    exp_acc = tl.zeros((BLOCK_N,), tl.float32)
    square_acc = tl.zeros_like(exp_acc)
    weight_acc, target_logit_acc = tl.zeros_like(exp_acc), tl.zeros_like(exp_acc)
    for block_start in tl.range(0, end, BLOCK_N, num_stages=3):
        cols = block_start + tl.arange(0, BLOCK_N)
        logits = tl.load(logits_ptr + cols, mask=cols < N, other=-float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(logits))
        exp_acc = exp_acc * tl.exp(row_max - new_max) + tl.exp(logits - new_max)
        row_max = new_max
        square_acc += tl.where(cols < start, logits * logits, 0.0)
        if HAS_SOFT_TARGETS:
            targets = tl.load(targets_ptr + batch_idx * N + cols, mask=cols < N, other=0)
            targets = tl.where(cols >= start, targets.to(tl.float32), 0.0)
            weight_acc += tl.where(targets < 0, float("nan"), targets)
            target_logit_acc += targets * tl.where(targets == 0, 0.0, logits)

    if HAS_SOFT_TARGETS:
        weight, target_logit = tl.sum(weight_acc), tl.sum(target_logit_acc)
    else:
        is_valid = (label >= 0) & (label < N)
        weight = tl.where(is_valid, (label >= start).to(tl.float32), float("nan"))
        target_logit = tl.load(logits_ptr + label, mask=is_valid & (label >= start), other=0.0)
        target_logit = target_logit.to(tl.float32)
    lse = row_max + tl.log(tl.where(weight == 0, 1.0, tl.sum(exp_acc)))
    loss = weight * (lse + tl.sum(square_acc) / tl.maximum(start, 1)) - target_logit
    stats_ptr += (1 + 3 * batch_idx) * E + expert_idx
    tl.store(stats_ptr, tl.where(weight == 0, 0.0, loss))
    tl.store(stats_ptr + E, weight)
    tl.store(stats_ptr + 2 * E, lse)


@triton.jit(do_not_specialize=["B"])
def expert_loss_reduce_kernel(
    stats_ptr: Ptr,
    sample_counts_ptr: Ptr,
    loss_ptr: Ptr,
    B: Int,
    E: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """A single program sums the rows' losses and weights, and stores the loss and the counts."""
    experts = tl.arange(0, BLOCK_E)
    loss_acc = tl.zeros((BLOCK_B, BLOCK_E), tl.float32)
    weight_acc = tl.zeros_like(loss_acc)
    for block_start in range(0, B, BLOCK_B):
        samples = block_start + tl.arange(0, BLOCK_B)[:, None].to(tl.int64)
        offsets = (1 + 3 * samples) * E + experts[None, :]
        mask = (samples < B) & (experts[None, :] < E)
        loss_acc += tl.load(stats_ptr + offsets, mask=mask, other=0.0)
        weight_acc += tl.load(stats_ptr + offsets + E, mask=mask, other=0.0)
    if sample_counts_ptr is None:
        counts = tl.sum(weight_acc, 0)
    else:
        counts = tl.load(sample_counts_ptr + experts, mask=experts < E, other=0.0)
    counts = tl.where(counts < _MIN_SAMPLE_COUNT, _MIN_SAMPLE_COUNT, counts)
    tl.store(stats_ptr + experts, counts, mask=experts < E)
    tl.store(loss_ptr, tl.sum(tl.sum(loss_acc, 0) / counts))


@triton.jit
def expert_loss_bwd_kernel(
    grad_loss_ptr: Ptr,
    logits_ptr: Ptr,
    targets_ptr: Ptr,
    stats_ptr: Ptr,
    grad_logits_ptr: Ptr,
    N: tl.constexpr,
    STARTS: tl.constexpr,
    HAS_SOFT_TARGETS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program computes BLOCK_N elements of one row's gradient."""
    E: tl.constexpr = len(STARTS)
    batch_idx, expert_idx, pid_n = unravel_program_id(E, tl.cdiv(N, BLOCK_N))
    start = _get_start(expert_idx, STARTS)
    scale = tl.load(grad_loss_ptr) / tl.load(stats_ptr + expert_idx)
    stats_ptr += (1 + 3 * batch_idx) * E + expert_idx
    weight, lse = tl.load(stats_ptr + E), tl.load(stats_ptr + 2 * E)
    cols = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = (batch_idx * E + expert_idx) * N + cols
    loss_mask = (cols < N) & (tl.broadcast_to(weight, cols.shape) != 0)

    logits = tl.load(logits_ptr + offsets, mask=loss_mask, other=-float("inf")).to(tl.float32)
    if HAS_SOFT_TARGETS:
        targets = tl.load(targets_ptr + batch_idx * N + cols, mask=loss_mask, other=0)
        targets = tl.where(cols >= start, targets.to(tl.float32), 0.0)
    else:
        targets = cols == tl.load(targets_ptr + batch_idx)
    grad_squares = tl.where(cols < start, logits, 0.0) * (2 / tl.maximum(start, 1))
    grad = (weight * (tl.exp(logits - lse) + grad_squares) - targets.to(tl.float32)) * scale
    tl.store(grad_logits_ptr + offsets, tl.where(loss_mask, grad, 0.0), mask=cols < N)


def forward(
    logits: TensorSpec,
    targets: TensorSpec,
    sample_counts: TensorSpec | None,
    starts: list[int],
    loss: TensorSpec,
    stats: TensorSpec,
) -> Launches:
    """Plan the pass over the rows, then their reduction."""
    B, E, N = logits.shape
    cols_per_warp = 128 if targets.ndim == 2 else 256  # Soft targets double the accumulators.
    block_n, block_e = get_block_size(N, 8 * cols_per_warp), next_power_of_2(E)
    yield KernelLaunch(
        expert_loss_fwd_kernel,
        B * E,
        logits,
        targets,
        stats,
        N=N,
        STARTS=tuple(starts),
        HAS_SOFT_TARGETS=targets.ndim == 2,
        BLOCK_N=block_n,
        num_warps=max(1, block_n // cols_per_warp),
        **get_maxnreg_options(logits, 128),
    )
    yield KernelLaunch(
        expert_loss_reduce_kernel,
        1,
        stats,
        sample_counts,
        loss,
        B,
        E=E,
        BLOCK_B=256 // block_e,
        BLOCK_E=block_e,
    )


def backward(
    grad_loss: TensorSpec,
    logits: TensorSpec,
    targets: TensorSpec,
    stats: TensorSpec,
    starts: list[int],
    grad_logits: TensorSpec,
) -> Launches:
    """Plan the elementwise gradient."""
    B, E, N = logits.shape
    block_n = get_block_size(N, 1024)
    yield KernelLaunch(
        expert_loss_bwd_kernel,
        B * E * cdiv(N, block_n),
        grad_loss,
        logits,
        targets,
        stats,
        grad_logits,
        N=N,
        STARTS=tuple(starts),
        HAS_SOFT_TARGETS=targets.ndim == 2,
        BLOCK_N=block_n,
    )
