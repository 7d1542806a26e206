"""`group_linear`: validation, dispatch and autograd."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlkernels.backends.selection import get_requested_backend
from mlkernels.ops._common.copies import cast_tensors
from mlkernels.ops._common.dispatch import OpDispatcher, can_plan_call
from mlkernels.ops._common.launch import run_planner
from mlkernels.ops._common.steps import Steps
from mlkernels.ops._common.tensor_spec import TensorLike, TensorSpec
from mlkernels.ops._common.tiling import cdiv
from mlkernels.ops._group_linear import reference
from mlkernels.utils.autocast import CASTABLE_DTYPES, cast_for_autocast, get_autocast_dtype
from mlkernels.utils.validation import MAX_SIZE, check_floating, check_shapes, check_size

OP = OpDispatcher("group_linear", "triton", "cuda")


def group_linear(
    h: Tensor, weight: Tensor, bias: Tensor | None = None, *, group_size: int | None = None
) -> Tensor:
    """Apply a linear layer in which each group of classes reads its own input vector.

    Args:
        h: `[B, G, D]`, one vector for each group.
        weight: `[N, D]`.
        bias: `[N]`.
        group_size: The classes in a group, by default `ceil(N / G)`. The last groups may be short
            or empty.

    Returns:
        `[B, N]`, with `out[b, c] = h[b, c // group_size] @ weight[c] + bias[c]`.
    """
    validate = partial(_validate_arguments, h, weight, bias, group_size)
    if can_plan_call(h, weight, bias, group_size):
        settings = get_requested_backend(), get_autocast_dtype(h)
        if results := run_planner(_plan_call, [settings, h, weight, bias, group_size], validate):
            return results[0]
    else:
        validate()
    return group_linear_unchecked(h, weight, bias, group_size=group_size)


def _validate_arguments(
    h: Tensor, weight: Tensor, bias: Tensor | None, group_size: int | None
) -> None:
    check_shapes(OP.name, h=(h, "B G D"), weight=(weight, "N D"), bias=(bias, "N"))
    if get_autocast_dtype(h) is None or torch.float64 in (h.dtype, weight.dtype):
        check_floating(OP.name, h=h, weight=weight, bias=bias)
    else:
        for name, tensor in (("h", h), ("weight", weight), ("bias", bias)):
            check_floating(OP.name, **{name: tensor})
    (_, G, D), N = h.shape, weight.shape[0]
    check_size("group_linear: the group count G", G)
    check_size("group_linear: the class count N", N)
    check_size("group_linear: the feature count D", D)
    if group_size is not None:
        check_size("group_size", group_size)
        if not N <= G * group_size <= 2 * MAX_SIZE:
            raise ValueError(
                f"group_linear: G * group_size must be from N = {N} to {2 * MAX_SIZE:,}, "
                f"got G = {G} and group_size = {group_size}"
            )


def _plan_call(
    settings: tuple[str, torch.dtype | None],
    h: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec | None,
    group_size: int | None,
) -> Steps[tuple[TensorSpec, ...]]:
    """Plan a call without gradients, or return () if its backend is not Triton.

    `settings` puts the requested backend and the autocast dtype into the signature.
    """
    (B, G, D), N, (_, autocast_dtype) = h.shape, len(weight), settings
    dtype = autocast_dtype if autocast_dtype and h.dtype in CASTABLE_DTYPES else h.dtype
    if select_backend(h.new_workspace(B, G, D, dtype=dtype), B, G, N, D) != "triton":
        return ()
    from mlkernels.ops._group_linear.triton_impl import plan_inference  # It imports Triton.

    (h,) = yield from cast_tensors([h], dtype)
    return (yield from plan_inference(h, weight, bias, group_size or cdiv(N, G)))


def group_linear_unchecked(
    h: Tensor, weight: Tensor, bias: Tensor | None = None, *, group_size: int | None = None
) -> Tensor:
    """`group_linear` for arguments that the caller has validated."""
    (B, G, D), N = h.shape, weight.shape[0]
    if group_size is None:
        group_size = cdiv(N, G)
    (h,) = cast_for_autocast(h)
    backend = select_backend(h, B, G, N, D)
    if backend != "triton":  # The Triton kernels read float32 parameters without a separate cast.
        h, weight, bias = cast_for_autocast(h, weight, bias)
    if backend == "torch":
        return reference.group_linear(h, weight, bias, group_size)
    return forward(h, weight, bias, group_size, backend)


def select_backend(x: TensorLike, B: int, G: int, N: int, D: int) -> str:
    """Return the backend for these sizes, with `x`'s device and dtype."""
    return OP.select_backend(x, None, (B, G, N, D))


@OP.custom_op()
def forward(
    h: Tensor, weight: Tensor, bias: Tensor | None, group_size: int, backend: str
) -> Tensor:
    return h.new_empty((h.shape[0], weight.shape[0]))


@OP.custom_op()
def backward(
    grad_out: Tensor, h: Tensor, weight: Tensor, group_size: int, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return h.new_empty(h.shape), weight.new_empty(weight.shape), weight.new_empty(weight.shape[:1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    h, weight, bias, *ctx.options = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(h, weight)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_h, grad_weight, grad_bias = backward(grad_out, *ctx.saved_tensors, *ctx.options)
    return grad_h, grad_weight, grad_bias if ctx.has_bias else None, None, None


forward.register_autograd(_setup_context, _backward)
