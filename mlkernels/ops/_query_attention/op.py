"""`query_attention`: validation, dispatch and autograd."""

from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.dispatch import OpDispatcher
from mlkernels.ops._common.tensor_spec import TensorLike
from mlkernels.ops._query_attention import reference
from mlkernels.utils.autocast import cast_for_autocast
from mlkernels.utils.dropout import generate_seed
from mlkernels.utils.validation import (
    check_floating,
    check_probability,
    check_shapes,
    check_size,
    check_token_mask,
)

OP = OpDispatcher("query_attention", "triton", "cuda", needs_tensor_cores=True)
MAX_HEAD_DIM = 128


def query_attention(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """Compute softmax attention with one set of queries for the whole batch.

    Args:
        q: `[G, H, d]`.
        k: `[B, S, H, d]`. It may be a view of a merged projection, which is read in place.
        v: `[B, S, H, d]`, likewise.
        mask: Boolean `[B, S]`, False for padding. A sample that is all padding gives zeros.
        dropout_p: The dropout probability for the attention probabilities.

    Returns:
        `[B, G, H, d]`.
    """
    check_shapes(OP.name, q=(q, "G H d"), k=(k, "B S H d"), v=(v, "B S H d"), mask=(mask, "B S"))
    q, k, v = cast_for_autocast(q, k, v)
    check_floating(OP.name, q=q, k=k, v=v)
    check_probability("dropout_p", dropout_p)
    check_token_mask(mask)
    check_size("query_attention: the query count G", q.shape[0], minimum=0)
    check_size("query_attention: the token count S", k.shape[1])
    check_size("query_attention: the head count H", k.shape[2])
    check_size("query_attention: the head dimension d", k.shape[3])
    return query_attention_unchecked(q, k, v, mask, dropout_p)


def query_attention_unchecked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float
) -> Tensor:
    """`query_attention` for validated arguments of one dtype."""
    backend = select_backend(q, k.shape[0], q.shape[0], k.shape[1], q.shape[2])
    if backend == "torch":
        return reference.query_attention(q, k, v, mask, dropout_p)
    return forward(q, k, v, mask, generate_seed(dropout_p, q.device), float(dropout_p), backend)[0]


def select_backend(x: TensorLike, B: int, G: int, S: int, head_dim: int) -> str:
    """Return the backend for these sizes, with `x`'s device and dtype."""
    reason = None
    if head_dim > MAX_HEAD_DIM:
        reason = f"head_dim exceeds the kernel maximum of {MAX_HEAD_DIM}"
    return OP.select_backend(x, reason, (B, G, S, head_dim))


@OP.custom_op("k", "v")
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    p: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the output, and each row's base-2 logsumexp [B, H, G]."""
    (G, H, d), B = q.shape, k.shape[0]
    return q.new_empty((B, G, H, d)), q.new_empty((B, H, G), dtype=torch.float32)


@OP.custom_op("k", "v")
def backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    p: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return grad_q, and grad_k and grad_v in one buffer [B, S, 2, H, d]."""
    B, S, H, d = k.shape
    return q.new_empty(q.shape), k.new_empty((B, S, 2, H, d))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.p, ctx.backend = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *tensors)


def _backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 7
    grad_q, grad_kv = backward(grad_out, *ctx.saved_tensors, ctx.p, ctx.backend)
    return grad_q, *grad_kv.unbind(2), None, None, None, None


forward.register_autograd(_setup_context, _backward)
