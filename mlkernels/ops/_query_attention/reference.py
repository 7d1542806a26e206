"""`query_attention` in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mlkernels.utils.dropout import dropout
from mlkernels.utils.tracing import is_eager, requires_aten

_MIN_PROBS_FOR_RECOMPUTATION = 2**20
_MAX_TOKENS_FOR_RECOMPUTATION = 512


def query_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    if mask is not None:  # Padding may hold NaN, and a row of zeros attends to zero.
        k, v = (x.masked_fill(~mask[:, :, None, None], 0) for x in (k, v))
    # PyTorch's fused CPU attention has no dropout or second derivative, and it hides NaN keys.
    if not (q.is_cpu or requires_aten() or k.shape[0] == 0):
        out = F.scaled_dot_product_attention(
            q.transpose(0, 1).expand(k.shape[0], -1, -1, -1),
            k.transpose(1, 2),
            v.transpose(1, 2),
            attn_mask=None if mask is None else _build_attention_mask(mask),
            dropout_p=p,
        )
    elif is_eager() and torch.is_grad_enabled() and _should_recompute(q, k):
        out = checkpoint(_attend, q, k, v, mask, p, use_reentrant=False)
    else:
        out = _attend(q, k, v, mask, p)
    return out.transpose(1, 2).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float) -> Tensor:
    return dropout(compute_probs(q, k, mask).to(v.dtype), p) @ v.transpose(1, 2)


def _should_recompute(q: Tensor, k: Tensor) -> bool:
    """With many tokens, peak memory occurs in attention's own backward, so nothing is saved."""
    prob_count = q.shape[0] * k.shape[:3].numel()
    return (
        prob_count >= _MIN_PROBS_FOR_RECOMPUTATION and k.shape[1] <= _MAX_TOKENS_FOR_RECOMPUTATION
    )


def compute_probs(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Return the attention probabilities, [B, H, G, S]."""
    q = q * q.shape[2] ** -0.5
    # The matmul copies q for each further sample, and the einsum copies the scores.
    if is_eager() and (k.shape[1] > k.shape[3] or k.shape[0] == 1):
        scores = q.transpose(0, 1) @ k.transpose(1, 2).contiguous().mT
    else:  # One matmul for each head, whose result softmax has to transpose.
        scores = torch.einsum("ghd,bshd->bhgs", q, k)
    if mask is not None:
        scores = scores.masked_fill(~_build_attention_mask(mask), -torch.inf)
    return scores.softmax(-1)


def _build_attention_mask(mask: Tensor) -> Tensor:
    """[B, 1, 1, S]. A sample with only padding attends to it, which keeps its softmax finite."""
    return (mask | ~mask.any(1, keepdim=True))[:, None, None]
