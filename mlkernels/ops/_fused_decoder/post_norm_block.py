"""Output projection and feed-forward network, each followed by dropout, residual and LayerNorm.

`parameters` are the weight and bias of out_proj, linear1, linear2, attention_norm and ffn_norm.
"""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.copies import cast_tensors, create_like, ensure_contiguous
from mlkernels.ops._common.dispatch import check_first_order
from mlkernels.ops._common.launch import run_planner
from mlkernels.ops._common.reduction import sum_partials
from mlkernels.ops._common.steps import Steps, TorchCall
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._fused_decoder import passes
from mlkernels.utils.torch_private import addmm_relu


def apply(
    attended: Tensor,
    residual: Tensor,
    seeds: Tensor | None,
    p: float,
    eps: tuple[float, float],
    parameters: list[Tensor],
) -> Tensor:
    """Return [B, G, D] for `attended` [B, G, D] and `residual` [B, G, D] or [G, D]."""
    tensors = attended, residual, *parameters
    if p > 0 or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)):
        return _PostNormBlock.apply(seeds, p, eps, *tensors)
    return run_planner(plan_forward, [False, 0.0, *eps, None, *tensors])[0]


def plan_forward(
    is_differentiable: bool,
    p: float,
    eps1: float,
    eps2: float,
    seeds: TensorSpec | None,
    attended: TensorSpec,
    residual: TensorSpec,
    *parameters: TensorSpec,
) -> Steps[tuple[TensorSpec, ...]]:
    """Return the output, and then the tensors that `_plan_backward` takes after `seeds`.

    Unless `is_differentiable`, `p` must be 0, both norms work in place, and nothing is saved.
    """
    out_weight, out_bias, weight1, bias1, weight2, bias2 = yield from cast_tensors(
        parameters[:6], attended.dtype
    )
    gamma1, beta1, gamma2, beta2 = parameters[6:]
    seed1, hidden_seed, seed2 = passes.unbind_seeds(seeds, 3)
    attended = yield from ensure_contiguous(attended)
    residual = yield from ensure_contiguous(residual)

    x1 = yield from passes.apply_linear(passes.flatten_rows(attended), out_weight, out_bias)
    h = create_like(x1) if is_differentiable else x1
    yield from passes.apply_add_layer_norm(x1, residual, gamma1, beta1, seed1, p, eps1, out=h)
    if is_differentiable:
        hidden = yield from passes.apply_linear(h, weight1, bias1)
        bitmask = yield from passes.apply_relu_dropout_(hidden, hidden_seed, p)
    else:  # The GEMM's ReLU epilogue may turn NaN into 0, but a NaN in h survives in the residual.
        hidden = yield from passes.apply_linear(h, weight1, bias1, _apply_linear_relu)
    x2 = yield from passes.apply_linear(hidden, weight2, bias2)
    shape = *attended.shape[:-1], x2.shape[1]
    out = create_like(x2, *shape) if is_differentiable else x2.view(*shape)
    yield from passes.apply_add_layer_norm(x2, h, gamma2, beta2, seed2, p, eps2, out=out)
    if not is_differentiable:
        return (out,)
    weights = out_weight, weight1, weight2, gamma1, gamma2
    return out, attended, residual, x1, h, hidden, bitmask, x2, *weights


class _PostNormBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, seeds: Tensor | None, p: float, eps: tuple[float, float], *tensors: Tensor
    ) -> Tensor:
        out, *saved = run_planner(plan_forward, [True, p, *eps, seeds, *tensors])
        ctx.save_for_backward(seeds, *saved)
        ctx.options, ctx.ffn_dim = (p, *eps), len(tensors[4])
        ctx.residual_shape = tensors[1].shape
        return out

    @staticmethod
    @passes.ignore_autocast
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("add_layer_norm")
        args = [ctx.needs_input_grad, *ctx.options, grad_out, *ctx.saved_tensors]
        ctx.maybe_clear_saved_tensors()  # The plan then frees them, unless the graph is retained.
        grad_attended, grad_residual, grad_out_weight, grad_weight1, grad_weight2, sums = (
            run_planner(_plan_backward, args)
        )
        sizes = [grad_out.shape[2]] * 6 + [ctx.ffn_dim]
        if grad_residual is None:
            *grads, grad_residual = sums.split_with_sizes([*sizes, ctx.residual_shape.numel()])
            grad_residual = grad_residual.view(ctx.residual_shape)
        else:
            grads = sums.split_with_sizes(sizes)
        grad_gamma1, grad_beta1, grad_out_bias, grad_gamma2, grad_beta2, grad_bias2, grad_bias1 = (
            grads
        )
        return (
            *(None, None, None, grad_attended, grad_residual),
            *(grad_out_weight, grad_out_bias, grad_weight1, grad_bias1, grad_weight2, grad_bias2),
            *(grad_gamma1, grad_beta1, grad_gamma2, grad_beta2),
        )


def _plan_backward(
    needs_input_grad: tuple[bool, ...],
    p: float,
    eps1: float,
    eps2: float,
    grad_out: TensorSpec,
    seeds: TensorSpec | None,
    *saved: TensorSpec,
) -> Steps[passes.Results]:
    """Return the gradients of `attended`, `residual` and the three weights, and the summed rest.

    The gradient of a shared residual is None, and ends the sums instead.
    """
    attended, residual, x1, h, hidden, bitmask, x2 = saved[:7]
    out_weight, weight1, weight2, gamma1, gamma2 = saved[7:]
    needs_attended, _, needs_out_weight, _, needs_weight1, _, needs_weight2 = needs_input_grad[3:10]
    (seed1, _, seed2), dtype = passes.unbind_seeds(seeds, 3), gamma1.dtype

    grad_x2, grad_h, norm2_partial = yield from passes.backpropagate_add_layer_norm(
        grad_out, x2, h, gamma2, seed2, p, eps2
    )
    grad_weight2 = yield from passes.compute_weight_grad(grad_x2, hidden, dtype, needs_weight2)
    grad_hidden = yield from passes.compute_input_grad(grad_x2, weight2)
    bias1_partial = yield from passes.backpropagate_relu_dropout_(grad_hidden, bitmask, p)
    grad_weight1 = yield from passes.compute_weight_grad(grad_hidden, h, dtype, needs_weight1)
    yield TorchCall(None, Tensor.addmm_, grad_h, grad_hidden, weight1)  # Adds the residual's part.

    grad_x1, grad_residual, norm1_partial = yield from passes.backpropagate_add_layer_norm(
        grad_h, x1, residual, gamma1, seed1, p, eps1
    )
    grad_out_weight = yield from passes.compute_weight_grad(
        grad_x1, passes.flatten_rows(attended), dtype, needs_out_weight
    )
    grad_attended = None
    if needs_attended:
        grad_attended = (yield from passes.compute_input_grad(grad_x1, out_weight)).view(
            *attended.shape
        )

    is_shared = residual.numel() != x1.numel()
    partials = norm1_partial, norm2_partial, bias1_partial, *[grad_residual] * is_shared
    sums = x1.new_workspace(sum(partial.shape[1] for partial in partials), dtype=dtype)
    yield from sum_partials(sums, *partials)
    weight_grads = grad_out_weight, grad_weight1, grad_weight2
    return grad_attended, None if is_shared else grad_residual, *weight_grads, sums


def _apply_linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return addmm_relu(bias, x, weight.t())
