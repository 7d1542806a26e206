"""ML-Decoder's layer: cross-attention from shared queries to an image, with no self-attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlkernels.backends import onednn
from mlkernels.layers.classifier import GroupClassifier
from mlkernels.layers.features import as_tokens
from mlkernels.layers.linear import FUSIBLE_LINEAR_TYPES, apply_linear, apply_linear_relu
from mlkernels.layers.post_norm import PostNormBlock, apply_add_norm
from mlkernels.ops.unchecked import compute_attention_probs, fused_decoder, query_attention
from mlkernels.utils.autocast import cast_for_autocast, get_autocast_dtype
from mlkernels.utils.dropout import generate_seeds
from mlkernels.utils.torch_private import get_plain_parameters, is_plain_module
from mlkernels.utils.tracing import is_eager
from mlkernels.utils.validation import (
    PLAIN_TENSOR_TYPES,
    check_probability,
    check_shapes,
    check_size,
    check_token_mask,
)

# Rows (samples times queries) that inference decodes at once. With oneDNN the activations then
# stay in cache. MKL repacks the weights at each call, so it needs more rows. On a GPU the limit
# only bounds memory.
_MAX_CPU_ROWS = 2**10 if onednn.PREFER_ONEDNN else 2**11
_MAX_GPU_ROWS = 2**21
_CHECKPOINT_BLOCK_COUNT = 8

_KV_LAYERS = (("embed", FUSIBLE_LINEAR_TYPES), ("kv_proj", FUSIBLE_LINEAR_TYPES))
_ALL_LAYERS = (*_KV_LAYERS, ("q_proj", FUSIBLE_LINEAR_TYPES), ("query_norm", (nn.LayerNorm,)))

type LogitFunction = Callable[[Tensor, slice], Tensor]


class QueryDecoder(nn.Module):
    """Decodes queries [G, D] against validated features, giving [B, G, D].

    Args:
        in_features: C, the features' channels.
        embed_dim: D.
        num_heads: H, the number of attention heads.
        ffn_dim: The feed-forward network's hidden size.
        dropout: The probability of every dropout.
        **factory: `device` and `dtype`.
    """

    def __init__(
        self,
        in_features: int,
        embed_dim: int,
        num_heads: int,
        ffn_dim: int,
        dropout: float,
        **factory: Any,
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("embed_dim", embed_dim)
        check_size("num_heads", num_heads)
        check_size("ffn_dim", ffn_dim)
        check_probability("dropout", dropout)
        if embed_dim % num_heads:
            raise ValueError(f"embed_dim {embed_dim} must be a multiple of num_heads {num_heads}")
        self.num_heads, self.dropout = num_heads, dropout
        self.embed = nn.Linear(in_features, embed_dim, **factory)
        self.query_norm = nn.LayerNorm(embed_dim, **factory)
        self.q_proj = nn.Linear(embed_dim, embed_dim, **factory)
        self.kv_proj = nn.Linear(embed_dim, 2 * embed_dim, **factory)
        self.block = PostNormBlock(embed_dim, ffn_dim, dropout, **factory)

    def forward(self, queries: Tensor, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return [B, G, D]. `mask` [B, S] is False for padding."""
        tokens, mask = _get_tokens(x, mask)
        parameters = self._get_fused_parameters(queries, tokens)
        if parameters is None:
            return self._decode(*self.prepare(queries), *self._project_tokens(tokens), mask)
        p = self._dropout_p
        seeds = generate_seeds(p, tokens.device, 5)
        attended, residual = fused_decoder.load_functions("cross_attention").CrossAttention.apply(
            p,
            self.query_norm.eps,
            self.num_heads,
            seeds,
            mask,
            _isolate_from_ddp(queries),
            tokens,
            *parameters,
        )
        return self.block(attended, residual, seeds)

    def prepare(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return what does not depend on the image: the residual [G, D] and q [G, H, d]."""
        queries = _isolate_from_ddp(queries).to(self.query_norm.weight.dtype)
        residual = apply_add_norm(self.query_norm, queries, queries, self._dropout_p)
        q = apply_linear(self.q_proj, residual)
        return residual.to(q.dtype), q.unflatten(1, (self.num_heads, -1))

    def infer(
        self,
        residual: Tensor,
        q: Tensor,
        x: Tensor,
        mask: Tensor | None = None,
        compute_logits: LogitFunction = lambda h, query_slice: h,
    ) -> Tensor:
        """Decode prepared queries in blocks, so that peak memory is bounded.

        `compute_logits(h, query_slice)` reduces each block [b, len(query_slice), D] before the
        blocks are concatenated along their first two dimensions.
        """
        tokens, mask = _get_tokens(x, mask)
        (batch_size, token_count, _), (query_count, embed_dim) = tokens.shape, residual.shape
        max_rows = _MAX_CPU_ROWS if tokens.is_cpu else _MAX_GPU_ROWS
        can_fuse = fused_decoder.can_fuse(tokens, embed_dim)  # It implies `is_eager`.
        if not (can_fuse or is_eager()) or batch_size * max(query_count, token_count) <= max_rows:
            out = self._infer_fused(residual, q, tokens, mask, compute_logits) if can_fuse else None
            if out is not None:
                return out
            h = self._decode(residual, q, *self._project_tokens(tokens), mask)
            return compute_logits(h, slice(None))
        chunks, chunk_size = [], max(1, max_rows // max(query_count, token_count))
        for samples in _split_evenly(batch_size, -(-batch_size // chunk_size)):
            k, v = self._project_tokens(tokens[samples])
            chunk_mask = None if mask is None else mask[samples]
            blocks = [
                compute_logits(self._decode(residual[block], q[block], k, v, chunk_mask), block)
                for block in _split_evenly(query_count, -(-query_count // max_rows))
            ]
            chunks.append(torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0])
        return torch.cat(chunks)

    def decode_with_checkpointing(
        self, queries: Tensor, x: Tensor, mask: Tensor | None, compute_logits: LogitFunction
    ) -> Tensor:
        """Decode blocks of queries, whose activations backward recomputes one block at a time.

        `compute_logits` is as for `infer`.
        """
        tokens, mask = _get_tokens(x, mask)
        inputs = _isolate_from_ddp(queries), *self._project_tokens(tokens)

        def decode_block(block: slice, queries: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return compute_logits(self._decode(*self.prepare(queries[block]), k, v, mask), block)

        query_count = queries.shape[0]
        *blocks, last_block = _split_evenly(query_count, min(query_count, _CHECKPOINT_BLOCK_COUNT))
        logits = [checkpoint(decode_block, block, *inputs, use_reentrant=False) for block in blocks]
        # Backward starts with the last block, so recomputing it would save no memory.
        return torch.cat([*logits, decode_block(last_block, *inputs)], 1)

    def attention(self, q: Tensor, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the prepared queries' attention probabilities, averaged over heads: [B, G, S]."""
        tokens, mask = _get_tokens(x, mask)
        k, _ = self._project_tokens(tokens)
        return compute_attention_probs(q.to(k.dtype), k, mask).mean(1)

    @property
    def _dropout_p(self) -> float:
        return float(self.dropout) if self.training else 0.0

    def _get_fused_parameters(self, queries: Tensor, tokens: Tensor) -> list[Tensor] | None:
        """Return the fused cross-attention's parameters, or None if it does not apply."""
        query_count, embed_dim = queries.shape
        if (
            fused_decoder.can_fuse(tokens, embed_dim)
            and type(queries) in PLAIN_TENSOR_TYPES
            and fused_decoder.can_fuse_relu(tokens)
            and fused_decoder.can_fuse_attention(tokens, query_count, embed_dim // self.num_heads)
            and (parameters := get_plain_parameters(self, _ALL_LAYERS))
            and parameters[0].shape[0] == embed_dim
            and fused_decoder.has_matmul_dtype(tokens, parameters, get_autocast_dtype(tokens))
        ):
            return parameters
        return None

    def _infer_fused(
        self,
        residual: Tensor,
        q: Tensor,
        tokens: Tensor,
        mask: Tensor | None,
        compute_logits: LogitFunction,
    ) -> Tensor | None:
        """Return `infer`'s result from one launch plan, or None if that does not apply."""
        block = self.block
        if not (
            not (self.training or block.training)
            and is_plain_module(block, (PostNormBlock,))
            and (block_parameters := block.get_fusible_parameters())
            and (parameters := get_plain_parameters(self, _KV_LAYERS))
        ):
            return None
        parameters += block_parameters
        group_size, other_tensors = None, [residual, q]
        if isinstance(compute_logits, GroupClassifier):
            classifier = compute_logits.weight, compute_logits.bias
            group_size = compute_logits.group_size
            parameters += classifier
            other_tensors += classifier
        if any(type(tensor) not in PLAIN_TENSOR_TYPES for tensor in other_tensors) or (
            torch.is_grad_enabled()
            and any(t.requires_grad for t in (residual, q, tokens, *parameters))
        ):
            return None
        out = fused_decoder.load_functions("inference").decode(
            residual, q, tokens, mask, block.get_eps(), group_size, parameters
        )
        return out if out is None or group_size else compute_logits(out, slice(None))

    def _project_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        memory = apply_linear_relu(self.embed, tokens.contiguous())
        k, v = apply_linear(self.kv_proj, memory).unflatten(2, (2, self.num_heads, -1)).unbind(2)
        return k, v

    def _decode(
        self, residual: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Tensor:
        attended = query_attention(q.to(k.dtype), k, v, mask, self._dropout_p)
        return self.block(attended.flatten(2), residual)


def _get_tokens(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return tokens [B, S, C] in the matmul dtype, and the validated mask.

    Padding becomes zeros: a NaN in it would otherwise reach the weights' gradients.
    """
    (tokens,) = cast_for_autocast(as_tokens(x))
    if mask is None:
        return tokens, None
    check_shapes("decoder", features=(tokens, "B S C"), mask=(mask, "B S"))
    check_token_mask(mask)
    return torch.where(mask.unsqueeze(2), tokens, 0), mask.contiguous()


def _isolate_from_ddp(queries: Tensor) -> Tensor:
    """DDP overwrites buffers at each forward, which invalidates one that is saved for backward."""
    is_distributed = dist.is_available() and dist.is_initialized()
    return queries.clone() if is_distributed and not queries.requires_grad else queries


def _split_evenly(count: int, num_slices: int) -> list[slice]:
    return [
        slice(i * count // num_slices, (i + 1) * count // num_slices) for i in range(num_slices)
    ]
