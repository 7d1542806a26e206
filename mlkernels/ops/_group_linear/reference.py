"""`group_linear` in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.backends import onednn
from mlkernels.utils.tracing import is_eager

_MIN_NUMEL_FOR_AUTOGRAD_FUNCTION = 2**16  # Of the weight. Below it, Python's overhead costs more.


def group_linear(h: Tensor, weight: Tensor, bias: Tensor | None, group_size: int) -> Tensor:
    """One batched matmul over the full groups, and one more if the last group is short."""
    class_count, group_count = weight.shape[0], h.shape[1]
    full_count, remainder = class_count // group_size, class_count % group_size
    if remainder == 0:
        h_full = h if full_count == group_count else h[:, :full_count]
        logits = _apply_equal_groups(h_full, weight, group_size)
    else:  # Splitting copies nothing, where padding would copy the weight.
        h_full, h_last, _ = h.split([full_count, 1, group_count - full_count - 1], dim=1)
        weight_full, weight_last = weight.split([class_count - remainder, remainder])
        logits = _apply_equal_groups(h_last, weight_last, remainder)
        if full_count:
            logits = torch.cat([_apply_equal_groups(h_full, weight_full, group_size), logits], 1)
    return (logits if bias is None else logits + bias).contiguous()


def _apply_equal_groups(h: Tensor, weight: Tensor, group_size: int) -> Tensor:
    weight = weight.unflatten(0, (-1, group_size))
    # From these sizes on, the call overhead of one matmul for each group is negligible.
    if (
        onednn.PREFER_ONEDNN
        and onednn.can_use_onednn(h, weight)
        and len(h) >= 8
        and group_size >= 256
    ):
        return torch.cat(list(map(onednn.linear, weight, h.transpose(0, 1).contiguous()))).t()
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return torch.bmm(h.transpose(0, 1), weight.mT).transpose(0, 1).contiguous().flatten(1)
    if h.is_cpu and is_eager() and weight.numel() >= _MIN_NUMEL_FOR_AUTOGRAD_FUNCTION:
        return _GroupMatmul.apply(h, weight).flatten(1)
    return _multiply_groups(h, weight).flatten(1)


def _multiply_groups(h: Tensor, weight: Tensor) -> Tensor:
    """Return [B, G, M]. With `weight` [G, M, D] as the left operand, its gradient is contiguous."""
    return torch.bmm(weight, h.permute(1, 2, 0)).permute(2, 0, 1).contiguous()


class _GroupMatmul(torch.autograd.Function):
    """Autograd transposes `weight` for `grad_h`, which is slow for batches of 2 to 8."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(h, weight)
        return _multiply_groups(h, weight).detach()  # A view could not be modified in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor]:
        (h, weight), grad = ctx.saved_tensors, grad.contiguous().transpose(0, 1)
        grad_h = torch.bmm(grad, weight).transpose(0, 1) if ctx.needs_input_grad[0] else None
        return grad_h, torch.bmm(grad.mT, h.transpose(0, 1))
