"""One transformer block of a timm ViT."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlkernels.layers.frozen_linear import FrozenLinear
from mlkernels.layers.linear import apply_linear
from mlkernels.layers.vit.attention import compute_attention_and_lse
from mlkernels.layers.vit.rotary import apply_rotary
from mlkernels.utils.torch_private import is_plain_module


class AttentionState(NamedTuple):
    """The detached tensors that determine a block's attention, softmax(q kᵀ · scale)."""

    q: Tensor
    """[B, H, M, head_dim]."""
    k: Tensor
    """[B, H, T, head_dim]."""
    lse: Tensor | None
    """[B, H, M]: the logsumexp of the scores, if the attention kernel provides it."""


class ViTBlock(nn.Module):
    """A timm `Block` or `EvaBlock` on fused attention, whatever its `attn_backend`.

    It shares the block's layers, under their names. It is called as a module, so hooks and
    `fully_shard` work on it. Set `grad_checkpointing` to recompute it in the backward pass.

    Args:
        block: A block of a model that passed `check_vit`.
    """

    norm1: nn.Module
    attn: Any
    ls1: nn.Module
    gamma_1: nn.Parameter | None
    drop_path1: nn.Module
    norm2: nn.Module
    mlp: Any
    ls2: nn.Module
    gamma_2: nn.Parameter | None
    drop_path2: nn.Module

    def __init__(self, block: Any) -> None:
        super().__init__()
        for name, layer in block.named_children():
            self.add_module(name, layer)
        # `Block` has layer scale as the modules ls1 and ls2, and `EvaBlock` as these parameters.
        for name in ("gamma_1", "gamma_2"):
            self.register_parameter(name, getattr(block, name, None))
        self.training = block.training
        self.grad_checkpointing = False
        self._init_values = getattr(block, "init_values", None)
        self._has_layer_scale_modules = hasattr(block, "ls1")
        self._has_exact_gelu = has_exact_gelu(block.mlp)
        self._has_fused_qkv = block.attn.qkv is not None
        self._has_qv_bias = getattr(block.attn, "q_bias", None) is not None
        self._num_kv_heads = getattr(block.attn, "num_kv_heads", block.attn.num_heads)

    def reset_parameters(self) -> None:
        """Initialize every weight."""
        for module in self.modules():
            if module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
        for gamma in self.parameters(recurse=False):
            nn.init.constant_(gamma, self._init_values)  # type: ignore[arg-type]

    def forward(
        self,
        x: Tensor,
        query_slice: slice | None = None,
        rotary: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Run the block.

        Args:
            x: Tokens [B, T, D].
            query_slice: The M tokens whose output is computed, by default all. They attend to all.
            rotary: This layer's table from `RotaryEmbedding`, for a ViT with rotary positions.
            return_attention: Whether to return an `AttentionState` too.

        Returns:
            Tokens [B, M, D], or a pair of them and the `AttentionState`.
        """
        is_recomputed = self.grad_checkpointing and torch.is_grad_enabled()
        inputs = x, query_slice, rotary, return_attention
        if is_recomputed:
            x, *state = checkpoint(self._run_layers, *inputs, use_reentrant=False)
        else:
            x, *state = self._run_layers(*inputs)
        if not return_attention:
            return x
        q, k = state[0].detach(), state[1].detach()
        # Views keep v alive. That is free where autograd saves v, and at inference on a GPU it is
        # worth the saved memory traffic.
        if is_recomputed or (q.is_cpu and not state[0].requires_grad):
            q, k = q.contiguous(), k.contiguous()
        return x, AttentionState(q, k, state[2] if len(state) == 3 else None)

    def _run_layers(
        self, x: Tensor, query_slice: slice | None, rotary: Tensor | None, needs_lse: bool
    ) -> tuple[Tensor, ...]:
        """Return the output, q, k and any logsumexp. A compiled checkpoint returns only tensors."""
        attn, normalized = self.attn, self.norm1(x)
        q, k, v = self._project_qkv(normalized, rotary)
        if query_slice is not None:
            x, normalized, q = x[:, query_slice], normalized[:, query_slice], q[:, :, query_slice]
        dropout_p, lse = attn.attn_drop.p if self.training else 0.0, None
        if needs_lse:
            out, lse = compute_attention_and_lse(q, k, v, dropout_p, attn.scale)
        else:
            out = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, scale=attn.scale)
        out = attn.norm(out.transpose(1, 2).flatten(2))
        if attn.gate is not None:
            out = out * attn.gate(normalized).sigmoid()
        out = attn.proj_drop(apply_linear(attn.proj, out))
        out = (
            self.ls1(out)
            if self._has_layer_scale_modules
            else _apply_layer_scale(out, self.gamma_1)
        )
        x = x + self.drop_path1(out)

        out = self._run_mlp(self.norm2(x))
        out = (
            self.ls2(out)
            if self._has_layer_scale_modules
            else _apply_layer_scale(out, self.gamma_2)
        )
        x = x + self.drop_path2(out)
        return (x, q, k) if lse is None else (x, q, k, lse)

    def _project_qkv(self, x: Tensor, rotary: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, each [B, H, T, head_dim]."""
        attn, num_heads, num_kv_heads = self.attn, self.attn.num_heads, self._num_kv_heads
        if self._has_fused_qkv:
            qkv = apply_linear(attn.qkv, x)
            if self._has_qv_bias:  # EVA keeps the biases outside the layer, and k has none.
                bias = torch.cat([attn.q_bias, torch.zeros_like(attn.v_bias), attn.v_bias])
                qkv = qkv + bias.to(qkv.dtype)
            heads = qkv.unflatten(2, (-1, attn.head_dim))
            q, k, v = heads.split([num_heads, num_kv_heads, num_kv_heads], 2)
        else:
            layers = attn.q_proj, attn.k_proj, attn.v_proj
            q, k, v = (apply_linear(layer, x).unflatten(2, (-1, attn.head_dim)) for layer in layers)
        q, k, v = attn.q_norm(q.transpose(1, 2)), attn.k_norm(k.transpose(1, 2)), v.transpose(1, 2)
        if rotary is not None:
            q, k = (apply_rotary(t, rotary, attn.rotate_half) for t in (q, k))
        if num_kv_heads != num_heads:
            k, v = (t.repeat_interleave(num_heads // num_kv_heads, 1) for t in (k, v))
        return q.to(v.dtype), k.to(v.dtype), v

    def _run_mlp(self, x: Tensor) -> Tensor:
        mlp = self.mlp
        if self._has_exact_gelu and is_plain_module(mlp.fc1, (FrozenLinear,)):
            return mlp.fc2(mlp.norm(mlp.fc1(x, gelu=True)))
        return apply_linear(mlp, x)


def has_exact_gelu(mlp: Any) -> bool:
    """Return whether `mlp` is timm's `Mlp` with GELU, without the tanh approximation."""
    from timm.layers import GELU, Mlp

    is_gelu = type(mlp) is Mlp and type(mlp.act) in (GELU, nn.GELU)
    return is_gelu and getattr(mlp.act, "approximate", "none") == "none"


def _apply_layer_scale(x: Tensor, gamma: Tensor | None) -> Tensor:
    return x if gamma is None else x * gamma
