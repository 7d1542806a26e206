"""`add_layer_norm`: validation, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._add_layer_norm import reference
from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.utils.dropout import generate_seed
from mlkernels.utils.validation import check_floating, check_probability, check_shapes, check_size

OP = OpDispatcher("add_layer_norm", "triton")
MAX_HIDDEN_SIZE = 4096


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
) -> Tensor:
    """Compute `layer_norm(residual + dropout(x))` over the last dimension, in one pass.

    As under autocast, `residual`, `weight` and `bias` may be float32 where `x` is half precision.

    Args:
        x: `[B, ..., D]`.
        residual: The shape of `x`, or of one sample, which the whole batch then shares.
        weight: `[D]`.
        bias: `[D]`.
        eps: Added to the variance.
        dropout_p: The dropout probability for `x`.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    _validate_tensors(x, residual, weight, bias)
    check_probability("dropout_p", dropout_p)
    return add_layer_norm_unchecked(x, residual, weight, bias, eps, dropout_p)


def add_layer_norm_unchecked(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, dropout_p: float
) -> Tensor:
    """`add_layer_norm` for arguments that the caller has validated."""
    backend = select_backend(x, x.shape[-1])
    if backend == "torch":
        return reference.add_layer_norm(x, residual, weight, bias, eps, dropout_p)
    seed = generate_seed(dropout_p, x.device)
    return forward(x, residual, weight, bias, seed, float(dropout_p), float(eps), backend)


def select_backend(x: Tensor, hidden_size: int) -> str:
    """Return the backend for rows of `hidden_size` elements with `x`'s device and dtype."""
    if hidden_size > MAX_HIDDEN_SIZE:
        return OP.select_backend(x, f"the last dimension exceeds the maximum of {MAX_HIDDEN_SIZE}")
    return OP.select_backend(x)


def _validate_tensors(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> None:
    dims = [*(f"n{axis}" for axis in range(x.ndim - 1)), "D"]
    residual_dims = dims[1:] if residual.ndim < x.ndim else dims
    if residual.ndim == x.ndim > 1 and residual.shape[0] == 1:
        residual_dims = ["1", *dims[1:]]
    check_shapes(
        OP.name,
        x=(x, " ".join(dims)),
        residual=(residual, " ".join(residual_dims or dims)),
        weight=(weight, "D"),
        bias=(bias, "D"),
    )
    check_size("add_layer_norm: x.shape[-1]", x.shape[-1])
    for name, other in (("residual", residual), ("weight", weight), ("bias", bias)):
        if not (other.dtype == torch.float32 and x.dtype in (torch.float16, torch.bfloat16)):
            check_floating(OP.name, x=x, **{name: other})
    check_floating(OP.name, weight=weight, bias=bias)


@OP.custom_op()
def forward(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    p: float,
    eps: float,
    backend: str,
) -> Tensor:
    return x.new_empty(x.shape)


@OP.custom_op()
def backward(
    grad_out: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    p: float,
    eps: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return grad_x, grad_residual, and [3, D]: grad_weight, grad_bias and grad_x's column sums."""
    column_sums = weight.new_empty((3, x.shape[-1]))
    return x.new_empty(x.shape), residual.new_empty(residual.shape), column_sums


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, residual, weight, _, seed, *ctx.options = inputs
    ctx.save_for_backward(x, residual, weight, seed)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_residual, column_sums = backward(grad_out, *ctx.saved_tensors, *ctx.options)
    grad_weight, grad_bias, _ = column_sums.unbind()
    return grad_x, grad_residual, grad_weight, grad_bias, None, None, None, None


forward.register_autograd(_setup_context, _backward)
