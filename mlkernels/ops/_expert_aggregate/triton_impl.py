"""The kernel of `expert_aggregate`, for features [B, E, D] and weight [E, N, D]."""

from typing import NamedTuple

import triton
import triton.language as tl

from mlkernels.backends.device import get_device_properties
from mlkernels.backends.tuning import select_config
from mlkernels.ops._common.launch import KernelLaunch, Launches
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import (
    cdiv,
    get_block_size,
    get_dot_precision,
    is_half_on_tensor_cores,
)
from mlkernels.ops._common.triton_lib import Int, Ptr, unravel_program_id


class KernelConfig(NamedTuple):
    """The block sizes and compiler options of `expert_aggregate_fwd_kernel`."""

    block_b: int
    block_n: int
    block_d: int
    num_warps: int
    num_stages: int


@triton.jit(do_not_specialize=["B"])
def expert_aggregate_fwd_kernel(
    features_ptr: Ptr,
    weight_ptr: Ptr,
    bias_ptr: Ptr,
    scale_ptr: Ptr,
    out_ptr: Ptr,
    B: Int,
    N: tl.constexpr,
    D: tl.constexpr,
    STARTS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program averages a [BLOCK_B, BLOCK_N] tile of logits over the experts that cover it.

    The last classes have the most experts, so their programs are scheduled first.
    """
    E: tl.constexpr = len(STARTS)
    _, reversed_pid_n, pid_b = unravel_program_id(tl.cdiv(N, BLOCK_N), tl.cdiv(B, BLOCK_B))
    rows = pid_b.to(tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)[:, None]
    cols = (tl.cdiv(N, BLOCK_N) - 1 - reversed_pid_n) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    expert_counts = tl.zeros((1, BLOCK_N), tl.int32)  # A class has experts 0 to its count - 1.
    for i in tl.static_range(E):
        expert_counts += (cols >= STARTS[i]).to(tl.int32)
    features_ptr += rows * E * D

    acc = tl.zeros((BLOCK_B, BLOCK_N), tl.float32)
    offsets = cols  # Into [E, N].
    for e in range(tl.max(expert_counts)):
        is_covered = (e < expert_counts) & (cols < N)
        logits = tl.zeros((BLOCK_B, BLOCK_N), tl.float32)
        for d_start in range(0, D, BLOCK_D):
            d = d_start + tl.arange(0, BLOCK_D)
            features_mask = (rows < B) & (d[None, :] < D)
            features = tl.load(features_ptr + e * D + d[None, :], mask=features_mask, other=0.0)
            weight_mask = is_covered & (d[:, None] < D)
            weight = tl.load(weight_ptr + offsets * D + d[:, None], mask=weight_mask, other=0.0)
            logits = tl.dot(features, weight, logits, input_precision=PRECISION)
        logits += tl.load(bias_ptr + offsets, mask=is_covered, other=0.0)
        scale = tl.load(scale_ptr + offsets, mask=is_covered, other=0.0)
        acc += tl.where(is_covered, logits * scale, 0.0)
        offsets += N
    tl.store(out_ptr + rows * N + cols, acc / expert_counts, mask=(rows < B) & (cols < N))


def _get_candidate_configs(features: TensorSpec, N: int) -> list[KernelConfig]:
    """Return the default first. A program holds two accumulator tiles, hence 8 warps."""
    B, _, D = features.shape
    device = get_device_properties(features.device)
    max_block = 64 if is_half_on_tensor_cores(features) else 32  # `wgmma` needs 64 rows.
    block_b, block_n, block_d = (get_block_size(size, max_block) for size in (B, N, D))
    while block_n > 16 and cdiv(N, block_n) * cdiv(B, block_b) < device.sm_count:
        block_n //= 2
    num_warps = 8 if block_b == block_n == max_block else 4
    configs = [KernelConfig(block_b, block_n, block_d, num_warps, 2 if device.is_amd else 3)]
    if device.capability == 90 and block_b == block_n == block_d == 64 and B > 64:
        # Larger tiles read the operands from L2 fewer times, which bounds the smaller one.
        configs = [KernelConfig(128, 64, 64, 8, 4), KernelConfig(128, 64, 128, 8, 3), *configs]
    elif not device.is_amd and max_block == 64:
        configs.append(configs[0]._replace(num_stages=5))
    return configs


def forward(
    features: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec,
    scale: TensorSpec,
    starts: list[int],
    out: TensorSpec,
) -> Launches:
    """Plan the single launch."""
    (B, E, D), N = features.shape, weight.shape[1]
    candidates = _get_candidate_configs(features, N)
    config = select_config("expert_aggregate_fwd", features, (B, E, N, D), candidates)
    yield KernelLaunch(
        expert_aggregate_fwd_kernel,
        cdiv(N, config.block_n) * cdiv(B, config.block_b),
        features,
        weight,
        bias,
        scale,
        out,
        B,
        N=N,
        D=D,
        STARTS=tuple(starts),
        BLOCK_B=config.block_b,
        BLOCK_N=config.block_n,
        BLOCK_D=config.block_d,
        PRECISION=get_dot_precision(features),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
