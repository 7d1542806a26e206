"""SigLIP's attention pool, which also embeds each token alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlkernels.utils.autocast import get_accumulator_dtype

LAYER_NORM_EPS = 1e-6


class AttentionPool(nn.Module):
    """Attention with one constant query, followed by a residual MLP.

    The query is folded into the key projection, so `score` gives each head's attention logit.
    """

    def __init__(self, embed_dim: int, num_heads: int, ffn_dim: int, **factory: Any) -> None:
        super().__init__()
        self.num_heads, self.ffn_dim = num_heads, ffn_dim
        self.score = nn.Linear(embed_dim, num_heads, bias=False, **factory)
        self.value = nn.Linear(embed_dim, embed_dim, **factory)
        self.out_proj = nn.Linear(embed_dim, embed_dim, **factory)
        self.norm = nn.LayerNorm(embed_dim, LAYER_NORM_EPS, **factory)
        self.fc1 = nn.Linear(embed_dim, ffn_dim, **factory)
        self.fc2 = nn.Linear(ffn_dim, embed_dim, **factory)

    def forward(self, tokens: Tensor, mask: Tensor | None, embed_tokens: bool) -> Tensor:
        """Return unit vectors `[B, 1, C]`, or with `embed_tokens` `[B, 1 + S, C]`.

        Index 0 is the pooled embedding. Index `1 + s` is the result of pooling token `s` alone.
        """
        scores = self.score(tokens)
        if mask is not None:
            scores = scores.masked_fill(~mask[..., None], torch.finfo(scores.dtype).min)
        values = self.value(tokens)
        probs = scores.softmax(1).to(values.dtype)  # [B, S, H]
        pooled = (probs[..., None] * values.unflatten(2, (self.num_heads, -1))).sum(1, keepdim=True)
        x = pooled.flatten(2).to(values.dtype)
        x = self.out_proj(torch.cat([x, values], 1) if embed_tokens else x)
        x = x + self.fc2(F.gelu(self.fc1(self.norm(x)), approximate="tanh"))
        return F.normalize(x.to(get_accumulator_dtype(x)), dim=2).to(x.dtype)


@torch.no_grad()
def convert_siglip_pool(pool: Any) -> dict[str, Tensor]:
    """Return the `state_dict` of an `AttentionPool` that equals transformers' pooling head."""
    attention = pool.attention
    query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
    query_bias, _, value_bias = attention.in_proj_bias.chunk(3)  # The key bias cancels in softmax.
    query = F.linear(pool.probe, query_weight, query_bias).view(attention.num_heads, 1, -1)
    score_weight = query @ key_weight.unflatten(0, (attention.num_heads, -1))
    return {
        "score.weight": score_weight[:, 0] * attention.head_dim**-0.5,
        "value.weight": value_weight,
        "value.bias": value_bias,
        **attention.out_proj.state_dict(prefix="out_proj."),
        **pool.layernorm.state_dict(prefix="norm."),
        **pool.mlp.state_dict(),
    }
