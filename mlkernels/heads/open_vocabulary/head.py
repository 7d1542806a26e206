"""The open-vocabulary head."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlkernels.heads.base import Head, insert_rows, reset_layers
from mlkernels.heads.checkpoint import Checkpoint, materialize_and_load
from mlkernels.heads.open_vocabulary.pool import LAYER_NORM_EPS, AttentionPool, convert_siglip_pool
from mlkernels.layers.features import as_tokens, check_features
from mlkernels.layers.inference import check_forward_methods, copy_for_inference
from mlkernels.utils.autocast import get_accumulator_dtype
from mlkernels.utils.tracing import requires_aten
from mlkernels.utils.validation import check_shapes, check_size, check_token_mask

_CLASS_BLOCK_SIZE = 512  # A constant, so that a graph with a dynamic batch size has blocks too.
# Added to SigLIP's logit bias if the patch term is used. It maximizes micro-F1 on VOC's training
# images at a probability threshold of 0.5.
_PATCH_BIAS = 2.4


class OpenVocabularyHead(Head):
    """Scores each class by the similarity of its text vector to an image and to its patches.

    With the unit embeddings `g` of the image and `p[s]` of its patches, and `t = logit_scale *
    text_vectors[n]`, the logit of class `n` depends on no other class:

        similarity = t @ g + log(mean(exp(t @ p[s]))) + logit_bias
        logit = scale[n] * similarity + weight[n] @ g + bias[n]

    `scale` starts at 1, and `weight` and `bias` at 0. The constructor gives random embeddings; a
    pretrained head comes from `mlkernels.from_class_names` or `from_siglip`.

    Args:
        in_features: The number of backbone channels C, which is also the size of a text vector.
        num_classes: The number of logits N.
        use_patches: Whether to add the patch term. It helps multi-label models only.
        num_heads: The number of heads of the attention pool.
        ffn_dim: The hidden size of the pool's MLP; by default `4 * in_features`.
        logit_scale: The inverse temperature of the similarity.
        logit_bias: The offset of the similarity.
        text_model: The Hub id or directory of the model that embeds further class names.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        use_patches: bool = True,
        num_heads: int = 12,
        ffn_dim: int | None = None,
        logit_scale: float = 10.0,
        logit_bias: float = 0.0,
        text_model: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("num_classes", num_classes)
        check_size("num_heads", num_heads)
        ffn_dim = 4 * in_features if ffn_dim is None else ffn_dim
        check_size("ffn_dim", ffn_dim)
        if in_features % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide in_features={in_features}")
        if not (0 < logit_scale < math.inf and math.isfinite(logit_bias)):
            raise ValueError(
                "logit_scale must be positive and finite, and logit_bias finite, got "
                f"{logit_scale} and {logit_bias}"
            )
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_features, self.use_patches, self.text_model = in_features, use_patches, text_model
        self.logit_scale, self.logit_bias = float(logit_scale), float(logit_bias)
        self.pool = AttentionPool(in_features, num_heads, ffn_dim, **factory)
        self.text_vectors = nn.Parameter(torch.empty(num_classes, in_features, **factory))
        self.scale = nn.Parameter(torch.empty(num_classes, **factory))
        self.weight = nn.Parameter(torch.empty(num_classes, in_features, **factory))
        self.bias = nn.Parameter(torch.empty(num_classes, **factory))
        self.register_config(
            device,
            use_patches=int(use_patches),
            logit_scale=self.logit_scale,
            logit_bias=self.logit_bias,
        )
        self._reset_classes()

    @property
    def out_features(self) -> int:
        """The number of logits."""
        return self.bias.shape[0]

    def reset_parameters(self) -> None:
        """Reinitialize all parameters, which discards the pretrained pool and text vectors."""
        reset_layers(self)
        self._reset_classes()

    def _reset_classes(self) -> None:
        nn.init.normal_(self.text_vectors, std=self.in_features**-0.5)
        nn.init.ones_(self.scale)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the logits.

        Args:
            x: The backbone's tokens `[B, S, C]`, or a map `[B, C, h, w]`.
            mask: Bool `[B, S]`, False for padding tokens.

        Returns:
            Logits `[B, N]`.
        """
        embeddings = self._embed_features(x, mask, self.use_patches)
        pooled = embeddings[:, 0]
        similarity = self._compute_similarity(pooled, self.text_vectors) + self.logit_bias
        if self.use_patches:
            similarity = similarity + self._compute_patch_term(embeddings[:, 1:], mask)
        logits = self.scale * similarity + F.linear(pooled, self.weight, self.bias)
        return logits.to(pooled.dtype)

    def class_attention(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the softmax, over the patches, of their similarity to each class.

        Args:
            x: As in `forward`.
            mask: As in `forward`.

        Returns:
            `[B, N, S]`. Each row sums to 1.
        """
        patches = self._embed_features(x, mask, embed_tokens=True)[:, 1:]
        return self._score_patches(patches, self.text_vectors, mask).softmax(2).to(patches.dtype)

    def _embed_features(self, x: Tensor, mask: Tensor | None, embed_tokens: bool) -> Tensor:
        check_features(x, self.in_features, self.weight)
        tokens = as_tokens(x)
        if mask is not None:
            check_shapes("OpenVocabularyHead", x=(tokens, "B S C"), mask=(mask, "B S"))
            check_token_mask(mask)
            tokens = tokens.masked_fill(~mask[..., None], 0)
        embeddings: Tensor = self.pool(tokens, mask, embed_tokens)
        return embeddings

    def _compute_similarity(self, embeddings: Tensor, text_vectors: Tensor) -> Tensor:
        cosine = F.linear(embeddings, text_vectors)
        return cosine.to(get_accumulator_dtype(cosine)) * self.logit_scale

    def _score_patches(self, patches: Tensor, text_vectors: Tensor, mask: Tensor | None) -> Tensor:
        scores = self._compute_similarity(patches, text_vectors).mT  # [B, N, S]
        if mask is None:
            return scores
        return scores.masked_fill(~mask[:, None], torch.finfo(torch.float16).min)

    def _compute_patch_term(self, patches: Tensor, mask: Tensor | None) -> Tensor:
        """Return the log-mean-exp `[B, N]`. No `[B, S, N]` tensor exists, even for backward."""
        patches = patches.contiguous()

        def reduce_block(text_vectors: Tensor) -> Tensor:
            return self._score_patches(patches, text_vectors, mask).logsumexp(2)

        blocks = self.text_vectors.split(_CLASS_BLOCK_SIZE)
        if len(blocks) > 1 and torch.is_grad_enabled() and not requires_aten():
            lse = torch.cat([checkpoint(reduce_block, b, use_reentrant=False) for b in blocks], 1)
        else:
            lse = torch.cat([reduce_block(block) for block in blocks], 1)
        is_real = torch.ones_like(patches[..., 0], dtype=torch.bool) if mask is None else mask
        return lse - is_real.sum(1, keepdim=True).clamp(min=1).to(lse.dtype).log()

    @torch.no_grad()
    def add_classes(self, count: int, text_vectors: Tensor | None = None) -> Self:
        """Append `count` classes in place, and return the head.

        Args:
            count: The number of classes to add.
            text_vectors: `[count, C]`, from `text_model`. Without them the classes have zero
                vectors, and must be learned from labels.
        """
        check_size("count", count)
        check_size("num_classes + count", self.out_features + count)
        zeros = self.weight.new_zeros(count, self.in_features)
        rows = {
            "text_vectors": zeros
            if text_vectors is None
            else normalize_text_vectors(text_vectors, count, self.in_features),
            # The classes of a softmax must share a temperature.
            "scale": torch.ones(count) if self.use_patches else self.scale.mean().expand(count),
            "weight": zeros,
            "bias": zeros[:, 0],
        }
        old_count = self.out_features
        for name, new_rows in rows.items():
            setattr(self, name, insert_rows(self.get_parameter(name), new_rows, old_count))
        return self

    @torch.no_grad()
    def rescale_logits(self, scale: Tensor, bias: Tensor) -> None:
        """Change the parameters so that the logits become `scale * logits + bias`, each `[N]`."""
        scale, bias = scale.to(self.bias), bias.to(self.bias)
        self.scale.mul_(scale)
        self.weight.mul_(scale[:, None])
        self.bias.mul_(scale).add_(bias)

    def for_inference(self) -> nn.Module:
        """Return a frozen copy in eval mode."""
        check_forward_methods(self)
        return copy_for_inference(self)

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that construct a head of this architecture."""
        return {
            "in_features": self.in_features,
            "num_classes": self.out_features,
            "use_patches": self.use_patches,
            "num_heads": self.pool.num_heads,
            "ffn_dim": self.pool.ffn_dim,
            "logit_scale": self.logit_scale,
            "logit_bias": self.logit_bias,
            "text_model": self.text_model,
        }

    @classmethod
    @torch.no_grad()
    def from_siglip(
        cls,
        model: Any,
        text_vectors: Tensor,
        *,
        use_patches: bool = True,
        text_model: str | None = None,
    ) -> Self:
        """Build a head with a copy of the attention pool of a pretrained model.

        Args:
            model: A `SiglipModel` or `Siglip2Model` of transformers.
            text_vectors: `[N, C]`, from that model's text encoder. They are normalized.
            use_patches: As in the constructor. Without patches the logits are those of `model`.
            text_model: As in the constructor.
        """
        pool: Any = getattr(getattr(model, "vision_model", None), "head", None)
        if not (hasattr(pool, "probe") and hasattr(model, "logit_bias")):
            raise TypeError(
                f"model must be a SiglipModel or a Siglip2Model, got {type(model).__name__}"
            )
        config = model.config.vision_config
        if (config.hidden_act, config.layer_norm_eps) != ("gelu_pytorch_tanh", LAYER_NORM_EPS):
            raise ValueError(
                f"expected hidden_act='gelu_pytorch_tanh' and layer_norm_eps={LAYER_NORM_EPS}, got "
                f"{config.hidden_act!r} and {config.layer_norm_eps}"
            )
        text_vectors = normalize_text_vectors(text_vectors, len(text_vectors), config.hidden_size)
        head = cls(
            config.hidden_size,
            len(text_vectors),
            use_patches=use_patches,
            num_heads=config.num_attention_heads,
            ffn_dim=config.intermediate_size,
            logit_scale=math.exp(model.logit_scale.item()),
            logit_bias=model.logit_bias.item() + (_PATCH_BIAS if use_patches else 0),
            text_model=text_model,
            device=pool.probe.device,
            dtype=pool.probe.dtype,
        )
        head.pool.load_state_dict(convert_siglip_pool(pool))
        head.text_vectors.copy_(text_vectors)
        return head

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], **options: Any) -> Self:
        """Build a head from its `state_dict`, whose keys may have any prefix.

        Args:
            state: The checkpoint.
            **options: `text_model`, `device` and `dtype`.

        Returns:
            A head with copies of the weights, by default on their device and in their dtype.
        """
        source = Checkpoint.find(state, "text_vectors")
        num_classes, in_features = source.get("text_vectors", None, None).shape
        head = cls(
            in_features,
            num_classes,
            use_patches=bool(source.get_config("use_patches", None, 1)),
            num_heads=len(source.get("pool.score.weight")),
            ffn_dim=len(source.get("pool.fc1.weight")),
            logit_scale=source.get_config("logit_scale", None, 1.0),
            logit_bias=source.get_config("logit_bias", None, 0.0),
            **{**options, "device": "meta"},
        )
        return materialize_and_load(head, source.get_native_weights(head), **options)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, num_classes={self.out_features}, "
            f"use_patches={self.use_patches}"
        )


def normalize_text_vectors(text_vectors: Tensor, count: int, in_features: int) -> Tensor:
    """Check that `text_vectors` is a finite `[count, in_features]`, and return its unit rows."""
    check_shapes("OpenVocabularyHead", text_vectors=(text_vectors, "N C"))
    if text_vectors.shape != (count, in_features):
        raise ValueError(
            f"text_vectors must be [{count}, {in_features}], got {list(text_vectors.shape)}"
        )
    if not text_vectors.isfinite().all():
        raise ValueError("text_vectors must be finite, got NaN or infinity")
    return F.normalize(text_vectors.to(get_accumulator_dtype(text_vectors)), dim=1)
