"""The whole decoder layer and its classifier as one plan, without dropout or gradients."""

import torch
from torch import Tensor

from mlkernels.backends.selection import get_requested_backend
from mlkernels.ops._common.copies import cast_tensors, create_like, ensure_contiguous
from mlkernels.ops._common.launch import run_planner
from mlkernels.ops._common.steps import Steps, TorchCall
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.ops._fused_decoder import dispatch, passes, post_norm_block
from mlkernels.ops._fused_decoder.transpose import flatten_tokens
from mlkernels.ops._group_linear import op as group_linear_op
from mlkernels.ops._group_linear import triton_impl as group_linear
from mlkernels.ops._query_attention import triton_impl as query_attention
from mlkernels.utils.autocast import get_autocast_dtype


def decode(
    residual: Tensor,
    q: Tensor,
    tokens: Tensor,
    mask: Tensor | None,
    eps: tuple[float, float],
    group_size: int | None,
    parameters: list[Tensor],
) -> Tensor | None:
    """Decode projected queries `q` [G, H, d], or return None if the kernels do not apply.

    `parameters` are those of embed, kv_proj and the post-norm block. With a `group_size`, the
    classifier's follow, and the result is the logits [B, N] instead of [B, G, D].
    """
    settings = get_requested_backend(), get_autocast_dtype(tokens)
    results = run_planner(
        _plan_decoder, [settings, *eps, group_size, residual, q, tokens, mask, *parameters]
    )
    return results[0] if results else None


def _plan_decoder(
    settings: tuple[str, torch.dtype | None],
    eps1: float,
    eps2: float,
    group_size: int | None,
    residual: TensorSpec,
    q: TensorSpec,
    tokens: TensorSpec,
    mask: TensorSpec | None,
    *parameters: TensorSpec,
) -> Steps[tuple[TensorSpec, ...]]:
    """`settings` puts the global state that the selections below read into the signature."""
    (G, H, head_dim), (B, S, _) = q.shape, tokens.shape
    (_, autocast_dtype), D = settings, H * head_dim
    # Five linear layers, two norms and the optional classifier, each with a weight and a bias.
    linear_parameters, norm_parameters, classifier = (
        parameters[:10],
        parameters[10:14],
        parameters[14:],
    )
    if not (
        dispatch.can_fuse_relu(tokens)
        and dispatch.can_fuse_attention(tokens, G, head_dim)
        and dispatch.has_matmul_dtype(tokens, linear_parameters + norm_parameters, autocast_dtype)
        and (
            group_size is None
            or group_linear_op.select_backend(tokens, B, G, *classifier[0].shape) == "triton"
        )
    ):
        return ()

    matmul_parameters = yield from cast_tensors(linear_parameters, tokens.dtype)
    embed_weight, embed_bias, kv_weight, kv_bias = matmul_parameters[:4]
    (q,) = yield from cast_tensors([q], tokens.dtype)
    q = yield from ensure_contiguous(q)
    x = yield from flatten_tokens(tokens)
    memory = yield from passes.apply_linear(x, embed_weight, embed_bias)
    yield TorchCall(None, Tensor.relu_, memory)  # The GEMM's epilogue may turn NaN into 0.
    kv = yield from passes.apply_linear(memory, kv_weight, kv_bias)
    k, v = kv.view(B, S, 2, H, head_dim).unbind(2)
    attended = create_like(q, B * G, D)
    yield from query_attention.forward(q, k, v, mask, None, 0.0, attended, None)

    block_parameters = *matmul_parameters[4:], *norm_parameters
    (h,) = yield from post_norm_block.plan_forward(
        False, 0.0, eps1, eps2, None, attended, residual, *block_parameters
    )
    h = h.view(B, G, D)
    if group_size is None:
        return (h,)
    return (yield from group_linear.plan_inference(h, classifier[0], classifier[1], group_size))
