"""Kernels of `attention_rollout`. Both compute tiles of q kᵀ and keep the scores in base 2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mlkernels.backends.tuning import select_config
from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv, get_dot_precision, is_half_on_tensor_cores
from mlkernels.ops._common.triton_heads import dot_qk, load_head_rows, pack_strides
from mlkernels.ops._common.triton_lib import LOG2_E, Float, Int, Ptr, Strides, unravel_program_id


class KernelConfig(NamedTuple):
    """A program keeps `block_m` rows of one operand and loops over the other by `block_n`."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attention_rollout_lse_kernel(
    q_ptr: Ptr,
    k_ptr: Ptr,
    lse_ptr: Ptr,
    q_strides: Strides,
    k_strides: Strides,
    scale: Float,
    query_count: Int,
    key_count: Int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program computes logsumexp(q kᵀ · scale) for BLOCK_M queries of one sample and head.

    q is [B, H, query_count, HEAD_DIM], and k is [B, H, key_count, HEAD_DIM].
    """
    batch_idx, head_idx, pid_m = unravel_program_id(NUM_HEADS, tl.cdiv(query_count, BLOCK_M))
    lse_ptr += (batch_idx * NUM_HEADS + head_idx) * query_count
    queries = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    query_mask = queries < query_count
    q = load_head_rows(q_ptr, q_strides, batch_idx, head_idx, pid_m * BLOCK_M, query_mask, HEAD_DIM)

    row_max = tl.full((BLOCK_M,), -3e38, tl.float32)  # Finite, so scores of -inf give 0, not NaN.
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, key_count, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        key_mask = keys < key_count
        k = load_head_rows(k_ptr, k_strides, batch_idx, head_idx, start, key_mask, HEAD_DIM)
        bias = tl.where(key_mask, 0.0, -float("inf"))  # Scaling and masking are one multiply-add.
        scores = dot_qk(q, k, PRECISION) * (scale * LOG2_E) + bias[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(tl.exp2(scores - new_max[:, None]), 1)
        row_max = new_max

    tl.store(lse_ptr + queries, (row_max + tl.log2(row_sum)) / LOG2_E, mask=query_mask)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attention_rollout_propagate_kernel(
    weights_ptr: Ptr,
    q_ptr: Ptr,
    k_ptr: Ptr,
    lse_ptr: Ptr,
    out_ptr: Ptr,
    q_strides: Strides,
    k_strides: Strides,
    lse_strides: Strides,
    scale: Float,
    query_count: Int,
    key_count: Int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program computes out[j] = Σ_i weights[i] exp(q[i] · k[j] · scale - lse[i]) for BLOCK_M
    keys of one sample and head. No exponential exceeds 1, so there is no running maximum.

    weights and lse are [B, H, query_count], and out is [B, H, key_count].
    """
    batch_idx, head_idx, pid_m = unravel_program_id(NUM_HEADS, tl.cdiv(key_count, BLOCK_M))
    lse_ptr += batch_idx * lse_strides[0] + head_idx * lse_strides[1]
    weights_ptr += (batch_idx * NUM_HEADS + head_idx) * query_count
    out_ptr += (batch_idx * NUM_HEADS + head_idx) * key_count
    keys = pid_m * BLOCK_M + tl.arange(0, BLOCK_M)
    key_mask = keys < key_count
    k = load_head_rows(k_ptr, k_strides, batch_idx, head_idx, pid_m * BLOCK_M, key_mask, HEAD_DIM)

    acc = tl.zeros((BLOCK_M,), tl.float32)
    # With an explicit `num_stages`, loads that feed no dot are prefetched too.
    for start in tl.range(0, query_count, BLOCK_N, num_stages=NUM_STAGES):
        queries = start + tl.arange(0, BLOCK_N)
        query_mask = queries < query_count
        q = load_head_rows(q_ptr, q_strides, batch_idx, head_idx, start, query_mask, HEAD_DIM)
        lse = tl.load(lse_ptr + queries, mask=query_mask, other=0.0)
        weights = tl.load(weights_ptr + queries, mask=query_mask, other=0.0)
        probs = tl.exp2(dot_qk(k, q, PRECISION) * (scale * LOG2_E) - (lse * LOG2_E)[None, :])
        acc += tl.sum(probs * weights[None, :], 1)

    tl.store(out_ptr + keys, acc, mask=key_mask)


def propagate(
    weights: TensorSpec,
    q: TensorSpec,
    k: TensorSpec,
    lse: TensorSpec | None,
    scale: float,
    out: TensorSpec,
) -> Launches:
    (B, H, query_count, _), key_count = q.shape, k.shape[2]
    strides = pack_strides(*q.stride()[:3]), pack_strides(*k.stride()[:3])
    scalars = scale, query_count, key_count
    if lse is None:
        lse = q.new_workspace(B, H, query_count)
        options = _get_launch_options("attention_rollout_lse_kernel", k)
        program_count = B * H * cdiv(query_count, options["BLOCK_M"])
        yield KernelLaunch(
            attention_rollout_lse_kernel, program_count, q, k, lse, *strides, *scalars, **options
        )
    options = _get_launch_options("attention_rollout_propagate_kernel", k)
    yield KernelLaunch(
        attention_rollout_propagate_kernel,
        B * H * cdiv(key_count, options["BLOCK_M"]),
        weights,
        q,
        k,
        lse,
        out,
        *strides,
        lse.stride()[:2],
        *scalars,
        NUM_STAGES=options["num_stages"],
        **options,
    )


def _get_launch_options(kernel_name: str, k: TensorSpec) -> dict[str, Any]:
    B, H, T, head_dim = k.shape
    config = select_config(kernel_name, k, (B * H, T, head_dim), _get_candidates(k))
    return {
        "NUM_HEADS": H,
        "HEAD_DIM": head_dim,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "PRECISION": get_dot_precision(k),
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


def _get_candidates(k: TensorSpec) -> tuple[KernelConfig, ...]:
    """Return the configurations that compile without register spills, the default first."""
    if not is_half_on_tensor_cores(k):
        return KernelConfig(32, 32, 8, 1), KernelConfig(32, 16, 4, 1)
    if k.shape[3] % 8:  # Rows are misaligned, so each element has its own address register.
        return KernelConfig(64, 32, 8, 1), KernelConfig(64, 16, 4, 1)
    return (
        KernelConfig(128, 64, 4, 3),
        KernelConfig(64, 64, 4, 3),
        KernelConfig(128, 64, 8, 3),
        KernelConfig(128, 32, 4, 3),
    )
