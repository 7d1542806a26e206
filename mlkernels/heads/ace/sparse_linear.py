"""A linear layer for the CPU whose backward skips the samples with a zero gradient.

An expert's loss involves only the samples of its own classes, which are few for later experts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlkernels.utils.autocast import get_autocast_dtype
from mlkernels.utils.torch_private import is_plain_module
from mlkernels.utils.tracing import is_eager
from mlkernels.utils.validation import PLAIN_TENSOR_TYPES

_MIN_MACS_FOR_ROW_SELECTION = 2**23  # Below it, a Python autograd function costs more.


def apply_row_sparse_linear(layer: Any, x: Tensor) -> Tensor:
    """Return `layer(x)` for `x` [B, D]."""
    if (
        x.is_cpu
        and is_eager()
        and is_plain_module(layer, (nn.Linear,))
        and type(layer.weight) in PLAIN_TENSOR_TYPES
        and len(x) * layer.weight.numel() >= _MIN_MACS_FOR_ROW_SELECTION
        and not get_autocast_dtype(x)
    ):
        return _RowSparseLinear.apply(x, layer.weight, layer.bias)
    return layer(x)


class _RowSparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows: Any = slice(None)
        if is_eager() and not torch.is_grad_enabled():  # A zero row may have a second derivative.
            rows = grad.abs().amax(1).nonzero().squeeze(1)
        grad = grad[rows]
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = grad.new_zeros(x.shape)
            grad_x[rows] = grad @ weight
        if ctx.needs_input_grad[1]:
            grad_weight = grad.t() @ x[rows]
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_x, grad_weight, grad_bias
