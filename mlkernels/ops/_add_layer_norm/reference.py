"""`add_layer_norm` in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.dropout import dropout


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float, p: float
) -> Tensor:
    summed = residual + dropout(x, p)
    if x.dtype == summed.dtype == weight.dtype == torch.float32:  # Even a no-op cast takes time.
        return F.layer_norm(summed, weight.shape, weight, bias, eps)
    if summed.is_cpu:  # The CPU kernel accumulates the parameters' gradients in the input's dtype.
        summed = summed.to(get_accumulator_dtype(summed))
    weight, bias = weight.to(summed.dtype), bias.to(summed.dtype)
    return F.layer_norm(summed, weight.shape, weight, bias, eps).to(x.dtype)
