"""The part of a post-norm transformer layer that follows attention."""

from typing import Any

from torch import Tensor, nn

from mlkernels.layers.linear import FUSIBLE_LINEAR_TYPES, apply_linear, apply_linear_relu
from mlkernels.ops.unchecked import add_layer_norm, fused_decoder
from mlkernels.utils.autocast import get_autocast_dtype
from mlkernels.utils.dropout import dropout, generate_seeds
from mlkernels.utils.torch_private import get_plain_parameters, is_plain_module

_FUSED_LAYERS = (
    *((name, FUSIBLE_LINEAR_TYPES) for name in ("out_proj", "linear1", "linear2")),
    *((name, (nn.LayerNorm,)) for name in ("attention_norm", "ffn_norm")),
)


def apply_add_norm(norm: Any, x: Tensor, residual: Tensor, dropout_p: float) -> Tensor:
    """Return `norm(residual + dropout(x))`, in one pass if `norm` is a plain LayerNorm."""
    if not is_plain_module(norm, (nn.LayerNorm,)):
        return norm(residual + dropout(x, dropout_p)).to(x.dtype)
    return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps, dropout_p)


class PostNormBlock(nn.Module):
    """Output projection and ReLU feed-forward, each with dropout, a residual and a LayerNorm.

    Args:
        embed_dim: D, the size of the input and output vectors.
        ffn_dim: The feed-forward network's hidden size.
        dropout: The probability of every dropout.
        **factory: `device` and `dtype`.
    """

    def __init__(self, embed_dim: int, ffn_dim: int, dropout: float, **factory: Any) -> None:
        super().__init__()
        self.dropout = dropout
        self.out_proj = nn.Linear(embed_dim, embed_dim, **factory)
        self.attention_norm = nn.LayerNorm(embed_dim, **factory)
        self.linear1 = nn.Linear(embed_dim, ffn_dim, **factory)
        self.linear2 = nn.Linear(ffn_dim, embed_dim, **factory)
        self.ffn_norm = nn.LayerNorm(embed_dim, **factory)

    def forward(self, attended: Tensor, residual: Tensor, seeds: Tensor | None = None) -> Tensor:
        """Return [B, G, D].

        Args:
            attended: The concatenated attention heads, [B, G, D].
            residual: [B, G, D], or [G, D] for the whole batch.
            seeds: The caller's result of `generate_seeds`, whose last three rows it leaves unused.
        """
        p = float(self.dropout) if self.training else 0.0
        if (
            fused_decoder.can_fuse(attended, attended.shape[2])
            and fused_decoder.can_fuse_relu(attended)
            and (parameters := self.get_fusible_parameters())
            and fused_decoder.has_matmul_dtype(attended, parameters, get_autocast_dtype(attended))
        ):
            if seeds is None or p == 0:
                seeds = generate_seeds(p, attended.device, 3)
            return fused_decoder.load_functions("post_norm_block").apply(
                attended, residual, seeds, p, self.get_eps(), parameters
            )
        h = apply_add_norm(self.attention_norm, apply_linear(self.out_proj, attended), residual, p)
        update = apply_linear(self.linear2, apply_linear_relu(self.linear1, h, p))
        return apply_add_norm(self.ffn_norm, update, h, p)

    def get_fusible_parameters(self) -> list[Tensor] | None:
        """Return the parameters in the fused functions' order, or None if a layer is not plain."""
        return get_plain_parameters(self, _FUSED_LAYERS)

    def get_eps(self) -> tuple[float, float]:
        """Return the `eps` of both norms."""
        layers: Any = self._modules  # Faster than `__getattr__`.
        return layers["attention_norm"].eps, layers["ffn_norm"].eps
