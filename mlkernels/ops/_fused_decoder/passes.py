"""Planners for the steps that the fused functions share. Activations are contiguous and 2-D."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import matmul

from mlkernels.ops._add_layer_norm import triton_impl as add_layer_norm
from mlkernels.ops._common.copies import create_like, ensure_contiguous
from mlkernels.ops._common.steps import Steps, TorchCall
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._common.tiling import cdiv
from mlkernels.ops._relu_dropout import triton_impl as relu_dropout
from mlkernels.utils import torch_private
from mlkernels.utils.autocast import disable_autocast

type Results = tuple[TensorSpec | None, ...]


def ignore_autocast(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Keep forward's dtypes in a backward pass that is started inside an autocast block."""

    @wraps(backward)
    def wrapper(ctx: Any, *grads: Tensor) -> Any:
        if not torch_private.is_any_autocast_enabled():
            return backward(ctx, *grads)
        with disable_autocast(grads[0]):
            return backward(ctx, *grads)

    return wrapper


def flatten_rows(x: TensorSpec) -> TensorSpec:
    """View a contiguous `x` as a matrix that keeps its last dimension."""
    return x if x.ndim == 2 else x.view(x.shape[:-1].numel(), x.shape[-1])


def unbind_seeds(seeds: TensorSpec | None, count: int) -> Sequence[TensorSpec | None]:
    """Return the last `count` rows of the result of `generate_seeds`."""
    return [None] * count if seeds is None else seeds.unbind()[-count:]


def apply_linear(
    x: TensorSpec, weight: TensorSpec, bias: TensorSpec, function: Callable[..., Tensor] = F.linear
) -> Steps[TensorSpec]:
    yield TorchCall(out := create_like(x, len(x), len(weight)), function, x, weight, bias)
    return out


def compute_input_grad(grad_out: TensorSpec, weight: TensorSpec) -> Steps[TensorSpec]:
    out = create_like(grad_out, len(grad_out), weight.shape[1])
    yield TorchCall(out, torch.mm, grad_out, weight)
    return out


def compute_weight_grad(
    grad_out: TensorSpec, x: TensorSpec, dtype: torch.dtype, is_needed: bool
) -> Steps[TensorSpec | None]:
    """Return `grad_out.T @ x` in the parameter's `dtype`; the GEMM itself writes float32."""
    if not is_needed:
        return None
    out = x.new_workspace(grad_out.shape[1], x.shape[1], dtype=dtype)
    if dtype is x.dtype:
        yield TorchCall(out, lambda a, b: torch.mm(a.t(), b), grad_out, x)
    else:
        yield TorchCall(out, partial(_multiply_transposed, dtype), grad_out, x)
    return out


def _multiply_transposed(dtype: torch.dtype, a: Tensor, b: Tensor) -> Tensor:
    """Return `a.T @ b` in `dtype`. cuBLAS cannot write float32 if it accumulates in float16."""
    accumulates_in_half = a.dtype is torch.float16 and matmul.allow_fp16_accumulation
    if dtype is not torch.float32 or a.is_cpu or accumulates_in_half:
        return torch.mm(a.t(), b).to(dtype)
    return torch.mm(a.t(), b, out_dtype=dtype)


def apply_relu_dropout_(x: TensorSpec, seed: TensorSpec | None, p: float) -> Steps[TensorSpec]:
    """Apply ReLU and dropout to `x` in place, and return the bitmask."""
    bitmask = x.new_workspace(cdiv(len(x), 8), x.shape[1], dtype=torch.uint8)
    yield from relu_dropout.forward(x, seed, p, x, bitmask)
    return bitmask


def backpropagate_relu_dropout_(
    grad: TensorSpec, bitmask: TensorSpec, p: float
) -> Steps[TensorSpec]:
    """Turn `grad` into the input's gradient in place, and return its partial column sums."""
    sums = grad.new_workspace(relu_dropout.get_partial_count(bitmask), grad.shape[1])
    yield from relu_dropout.backward(grad, bitmask, p, grad, sums)
    return sums


def apply_add_layer_norm(
    x: TensorSpec,
    residual: TensorSpec,
    weight: TensorSpec,
    bias: TensorSpec,
    seed: TensorSpec | None,
    p: float,
    eps: float,
    out: TensorSpec,
) -> Steps[TensorSpec]:
    """Write `layer_norm(residual + dropout(x))` to `out`, which may be `x`, and return it."""
    weight = yield from ensure_contiguous(weight)
    bias = yield from ensure_contiguous(bias)
    yield from add_layer_norm.forward(x, residual, weight, bias, seed, p, eps, out)
    return out


def backpropagate_add_layer_norm(
    grad_out: TensorSpec,
    x: TensorSpec,
    residual: TensorSpec,
    weight: TensorSpec,
    seed: TensorSpec | None,
    p: float,
    eps: float,
) -> Steps[tuple[TensorSpec, TensorSpec, TensorSpec]]:
    """Return grad_x, grad_residual, and partial sums of (grad_weight, grad_bias, grad_x).

    For a shared residual, grad_residual is a partial sum too.
    """
    grad_out = yield from ensure_contiguous(grad_out)
    weight = yield from ensure_contiguous(weight)
    grid = add_layer_norm.get_backward_grid(x, residual)
    if residual.numel() == x.numel():
        grad_residual = create_like(residual)
    else:
        grad_residual = x.new_workspace(grid.num_splits, residual.numel())
    outputs = create_like(x), grad_residual, x.new_workspace(grid.program_count, 3 * x.shape[1])
    yield from add_layer_norm.backward_partial(
        grad_out, x, residual, weight, seed, p, eps, *outputs
    )
    return outputs
