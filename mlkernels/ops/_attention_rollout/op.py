"""`attention_rollout`: validation, dispatch, and the loop from the last layer to the first."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from mlkernels.ops._attention_rollout import reference
from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.utils.autocast import cast_for_autocast, disable_autocast, get_accumulator_dtype
from mlkernels.utils.validation import check_floating, check_probability, check_shapes

OP = OpDispatcher("attention_rollout", "triton", "cuda", needs_tensor_cores=True)
MAX_HEAD_DIM = 128


def attention_rollout(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    *,
    lse: Sequence[Tensor | None] | None = None,
    scale: float | None = None,
    row: int | slice = 0,
    heads: Literal["each", "mean"] = "each",
    residual: float = 0.0,
) -> Tensor:
    """Compute one row of A_L ··· A_1, where A = softmax(q kᵀ · scale), in memory linear in T.

    Args:
        queries: One [B, H, T, head_dim] tensor for each layer, first layer first.
        keys: The same for the keys.
        lse: For each layer, None or `logsumexp(q kᵀ · scale, -1)` as float32 [B, H, T], which
            fused attention computes anyway. With it, the kernels make one pass over the layer
            instead of two. Its values are not checked.
        scale: The factor of the scores, by default `head_dim ** -0.5`.
        row: The index of the token. A slice gives the mean of those rows, as for a model that
            pools its tokens.
        heads: With "each", every head has its own product. "mean" averages the heads in each layer.
        residual: The weight r of the skip connection: (1 - r) A + r I replaces A.

    Returns:
        [B, H, T], or [B, T] with `heads="mean"`, in float32 (float64 for float64 inputs), with no
        gradient.
    """
    queries, keys = _validate_layers(queries, keys)
    first = queries[0]
    lse = _validate_lse(lse, queries)
    B, H, T, head_dim = first.shape
    if heads not in ("each", "mean"):
        raise ValueError(f'heads must be "each" or "mean", got {heads!r}')
    check_probability("residual", residual)
    scale = float(head_dim**-0.5 if scale is None else scale)
    unsupported_reason = None
    if head_dim > MAX_HEAD_DIM:
        unsupported_reason = f"head_dim={head_dim} exceeds the kernel maximum of {MAX_HEAD_DIM}"
    backend = OP.select_backend(first, unsupported_reason, sizes=(B * H, T, head_dim))

    rows = row if isinstance(row, slice) else slice(row, row + 1 or None)
    weights = first.new_zeros(B, H, T, dtype=get_accumulator_dtype(first))
    row_count = weights[:, :, rows].shape[2]
    if row_count == 0:
        raise IndexError(f"row {row} is out of range for {T} tokens")
    weights[:, :, rows].fill_(1 / row_count)
    with disable_autocast(weights):
        for index in reversed(range(len(queries))):
            row_weights, q, k, row_lse = weights, queries[index], keys[index], lse[index]
            if index == len(queries) - 1:  # The other rows have a weight of zero.
                row_weights, q = weights[:, :, rows], q[:, :, rows]
                row_lse = None if row_lse is None else row_lse[:, :, rows]
            if backend == "torch":
                out = reference.propagate(row_weights, q, k, row_lse, scale)
            else:
                out = propagate(row_weights, q, k, row_lse, scale, backend)
            if heads == "mean":
                out = out.mean(1, keepdim=True).expand_as(weights)
            weights = out.lerp(weights, residual) if residual else out
    return weights if heads == "each" else weights[:, 0].contiguous()


@OP.custom_op("q", "k", "lse")
def propagate(
    weights: Tensor, q: Tensor, k: Tensor, lse: Tensor | None, scale: float, backend: str
) -> Tensor:
    """`reference.propagate`, with `weights`, `lse` and the result in float32."""
    return k.new_empty(k.shape[:3], dtype=torch.float32)


def _validate_layers(
    queries: Sequence[Tensor], keys: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return both lists, detached and cast for autocast."""
    if isinstance(queries, Tensor) or isinstance(keys, Tensor):
        raise TypeError(f"{OP.name} takes lists with one [B, H, T, head_dim] tensor for each layer")
    if not 0 < len(queries) == len(keys):
        raise ValueError(
            f"{OP.name} needs queries and keys for the same layers, at least one; "
            f"got {len(queries)} and {len(keys)}"
        )
    named = {
        f"{name}[{index}]": tensor
        for name, tensors in (("queries", queries), ("keys", keys))
        for index, tensor in enumerate(tensors)
    }
    check_shapes(OP.name, **{name: (tensor, "B H T head_dim") for name, tensor in named.items()})
    if 0 in queries[0].shape[1:]:
        raise ValueError(
            f"{OP.name}: H, T and head_dim must be at least 1, got {list(queries[0].shape)}"
        )
    layers = list(cast_for_autocast(*(tensor.detach() for tensor in named.values())))
    check_floating(OP.name, **dict(zip(named, layers, strict=True)))
    return layers[: len(queries)], layers[len(queries) :]


def _validate_lse(
    lse: Sequence[Tensor | None] | None, queries: list[Tensor]
) -> list[Tensor | None]:
    """Return one detached tensor or None for each layer."""
    if lse is None:
        return [None] * len(queries)
    if isinstance(lse, Tensor):
        raise TypeError(
            f"{OP.name}: lse must be a list with one entry for each layer, got a tensor"
        )
    if len(lse) != len(queries):
        raise ValueError(f"{OP.name}: lse has {len(lse)} entries for {len(queries)} layers")
    layouts = {f"lse[{index}]": (tensor, "B H T") for index, tensor in enumerate(lse)}
    check_shapes(OP.name, queries=(queries[0], "B H T head_dim"), **layouts)
    dtype = get_accumulator_dtype(queries[0])
    for index, tensor in enumerate(lse):
        if tensor is not None and tensor.dtype != dtype:
            raise TypeError(f"{OP.name}: lse[{index}] must be {dtype}, got {tensor.dtype}")
    return [None if tensor is None else tensor.detach() for tensor in lse]
