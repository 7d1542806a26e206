"""`relu_dropout`: validation, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._relu_dropout import reference
from mlkernels.utils.dropout import generate_seed
from mlkernels.utils.validation import check_floating, check_probability

OP = OpDispatcher("relu_dropout", "triton")


def relu_dropout(x: Tensor, p: float) -> Tensor:
    """Apply ReLU and then dropout, in one pass.

    Args:
        x: A floating-point tensor of any shape.
        p: The dropout probability.

    Returns:
        `dropout(relu(x), p)`, with the shape and dtype of `x`.
    """
    check_floating(OP.name, x=x)
    check_probability("p", p)
    backend = OP.select_backend(x)
    if backend == "torch":
        return reference.relu_dropout(x, p)
    return forward(x, generate_seed(p, x.device), float(p), backend)[0]


def _allocate_bitmask(x: Tensor) -> Tensor:
    """Allocate one bit for each element of `x`."""
    row_count = 1
    for size in x.shape[:-1]:
        row_count *= size
    return x.new_empty(((row_count + 7) // 8, x.shape[-1] if x.ndim else 1), dtype=torch.uint8)


@OP.custom_op()
def forward(x: Tensor, seed: Tensor | None, p: float, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _allocate_bitmask(x)


@OP.custom_op()
def backward(grad_out: Tensor, bitmask: Tensor, p: float, backend: str) -> Tensor:
    return grad_out.new_empty(grad_out.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, ctx.p, ctx.backend = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 4
    return backward(grad_out, *ctx.saved_tensors, ctx.p, ctx.backend), None, None, None


forward.register_autograd(_setup_context, _backward)
