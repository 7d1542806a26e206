"""The ML-Decoder head."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlkernels.heads.base import Head, insert_rows, reset_layers
from mlkernels.heads.checkpoint import Checkpoint, materialize_and_load
from mlkernels.heads.ml_decoder import checkpoints
from mlkernels.layers.classifier import GroupClassifier, GroupClassifierMixin
from mlkernels.layers.decoder import QueryDecoder
from mlkernels.layers.features import check_features
from mlkernels.layers.inference import InferenceModule, copy_for_inference
from mlkernels.ops.unchecked import group_linear
from mlkernels.utils.autocast import disable_autocast
from mlkernels.utils.tracing import is_eager
from mlkernels.utils.validation import check_size

_DEFAULT_NUM_GROUPS = 100


class FusedMLDecoder(GroupClassifierMixin, Head):
    """A classification head in which groups of classes attend to the backbone's spatial features.

    Args:
        in_features: The number of channels C of the backbone's features.
        num_classes: The number of logits N.
        num_groups: The maximum number of queries, by default 100. Each query decodes
            ceil(N / num_groups) classes, and queries without a class are dropped.
        group_size: The number of classes per query, as an alternative to `num_groups`.
        embed_dim: The decoder's embedding size D.
        num_heads: The number of attention heads.
        ffn_dim: The hidden size of the feed-forward block.
        dropout: The probability of every dropout in the decoder.
        learn_queries: Whether the queries are trained. Otherwise they are a fixed N(0, 1) sample,
            equal in every process whatever its seed.
        residual_gain: The initial scale of the queries in the residual stream, relative to the
            attention output. It affects only initialization. 0.1 suits a frozen CNN.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    queries: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        num_groups: int | None = None,
        group_size: int | None = None,
        embed_dim: int = 768,
        num_heads: int = 8,
        ffn_dim: int = 2048,
        dropout: float = 0.1,
        learn_queries: bool = False,
        residual_gain: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("num_classes", num_classes)
        if group_size is None:
            num_groups = _DEFAULT_NUM_GROUPS if num_groups is None else num_groups
            check_size("num_groups", num_groups)
            group_size = -(-num_classes // num_groups)
        elif num_groups is not None:
            raise ValueError(
                f"pass either num_groups or group_size, got {num_groups=} and {group_size=}"
            )
        check_size("group_size", group_size)
        if not 0 < residual_gain < torch.inf:
            raise ValueError(f"residual_gain must be positive and finite, got {residual_gain}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_features, self.out_features = int(in_features), int(num_classes)
        self.group_size = int(group_size)
        self.decoder = QueryDecoder(in_features, embed_dim, num_heads, ffn_dim, dropout, **factory)
        self.weight = nn.Parameter(torch.empty(num_classes, embed_dim, **factory))
        self.bias = nn.Parameter(torch.empty(num_classes, **factory))
        queries = torch.empty(self.num_groups, embed_dim, **factory)
        self.queries = nn.Parameter(queries) if learn_queries else nn.Buffer(queries)
        self.register_config(device, num_heads=num_heads, group_size=self.group_size)
        self.grad_checkpointing = self._has_warned = False
        self._ffn_dim, self._residual_gain = int(ffn_dim), float(residual_gain)
        self._initialize()

    @property
    def num_groups(self) -> int:
        """The number of queries G."""
        return -(-self.out_features // self.group_size)

    def reset_parameters(self) -> None:
        """Reinitialize all parameters and the queries."""
        reset_layers(self)
        self._initialize()

    @torch.no_grad()
    def _initialize(self) -> None:
        """Complete the initialization that the layers did themselves."""
        self.decoder.query_norm.weight.mul_(self._residual_gain)
        self.decoder.q_proj.weight.mul_(1 / self._residual_gain)  # Attention scores are unchanged.
        self._initialize_classifier()
        if not self.queries.is_meta:
            self.queries.copy_(self._sample_queries())

    def _initialize_classifier(self) -> None:
        _initialize_class_weights(self.weight)
        nn.init.zeros_(self.bias)

    def _sample_queries(self) -> Tensor:
        shape = self.num_groups, self.weight.shape[1]
        if isinstance(self.queries, nn.Parameter):
            return self.queries.new_empty(shape).normal_()
        # FSDP does not broadcast buffers, so all ranks must sample the same values.
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the logits.

        Args:
            x: A feature map [B, C, h, w], tokens [B, S, C] or pooled features [B, C].
            mask: [B, S], False for padding tokens.

        Returns:
            The logits [B, N].
        """
        weight = self.weight
        check_features(x, self.in_features, weight)
        if x.ndim == 2 and is_eager() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "FusedMLDecoder got pooled features [B, C], so it attends to a single token. "
                "mlkernels.replace_head(model, num_classes) passes it the features before pooling.",
                stacklevel=4,
            )
        if self.grad_checkpointing and torch.is_grad_enabled():
            return self.decoder.decode_with_checkpointing(
                self.queries, x, mask, GroupClassifier(weight, self.bias, self.group_size)
            )
        return group_linear(
            self.decoder(self.queries, x, mask), weight, self.bias, group_size=self.group_size
        )

    def _decode_groups(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.grad_checkpointing and torch.is_grad_enabled():
            return self.decoder.decode_with_checkpointing(self.queries, x, mask, lambda h, _: h)
        return self.decoder(self.queries, x, mask)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Decode in blocks of queries and recompute each in backward, to reduce peak memory."""
        self.grad_checkpointing = enable

    @torch.no_grad()
    def add_classes(self, count: int) -> Self:
        """Append `count` newly initialized classes in place; the existing logits do not change.

        The group size is kept, so queries are added as needed. `weight`, `bias` and `queries`
        are replaced by new tensors: create the optimizer and any DDP wrapper afterwards.

        Returns:
            This head.
        """
        check_size("count", count, minimum=0)
        check_size("num_classes + count", self.out_features + count)
        class_count, query_count = self.out_features, self.num_groups
        new_weight = _initialize_class_weights(self.weight.new_empty(count, self.weight.shape[1]))
        self.weight = insert_rows(self.weight, new_weight, class_count)
        self.bias = insert_rows(self.bias, self.bias.new_zeros(count), class_count)
        self.out_features += int(count)
        self.queries = insert_rows(self.queries, self._sample_queries()[query_count:], query_count)
        return self

    def class_attention(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return each class's attention [B, N, S], averaged over heads; inputs as in `forward`."""
        check_features(x, self.in_features, self.weight)
        attention = self.decoder.attention(self.decoder.prepare(self.queries)[1], x, mask)
        return attention[:, torch.arange(self.out_features, device=x.device) // self.group_size]

    def for_inference(self) -> nn.Module:
        """Return a frozen copy with the query path precomputed, called as `copy(x, mask=None)`."""
        return InferenceMLDecoder(self).eval()

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return JSON-serializable keywords that construct a head of the same architecture."""
        return {
            "in_features": self.in_features,
            "num_classes": self.out_features,
            "group_size": self.group_size,
            "embed_dim": self.weight.shape[1],
            "num_heads": int(self.decoder.num_heads),
            "ffn_dim": self._ffn_dim,
            "dropout": float(self.decoder.dropout),
            "learn_queries": isinstance(self.queries, nn.Parameter),
            "residual_gain": self._residual_gain,
        }

    @classmethod
    def from_state_dict(
        cls, state: Mapping[str, Any], num_heads: int | None = None, **options: Any
    ) -> Self:
        """Build a head from a checkpoint in this library's, timm's or the authors' layout.

        Args:
            state: The checkpoint. The head's keys may have any prefix.
            num_heads: For timm's and the authors' layouts, which do not store it; by default 8.
            **options: `dropout`, `learn_queries`, `device` and `dtype`.

        Returns:
            A head with copies of the weights, by default on their device and in their dtype.
        """
        source = Checkpoint.find(state, checkpoints.NATIVE_KEY, checkpoints.UPSTREAM_KEY)
        sizes = checkpoints.get_decoder_sizes(source)
        is_native = source.anchor == checkpoints.NATIVE_KEY
        if is_native:
            weights = {name: source.get(name, None, None) for name in ("queries", "weight")}
        else:
            weights = checkpoints.convert_decoder_weights(source)
            weights |= checkpoints.convert_output_weights(source, sizes["embed_dim"])
        num_classes, num_groups = len(weights["weight"]), len(weights["queries"])
        head = cls(
            num_classes=num_classes,
            group_size=source.get_config("group_size", None, -(-num_classes // num_groups)),
            num_heads=source.get_config("num_heads", num_heads, 8),
            **sizes,
            **{**options, "device": "meta"},
        )
        if is_native:
            weights = source.get_native_weights(head, optional_config=["group_size"])
        return materialize_and_load(head, weights, **options)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if prefix + "weight" in state_dict:  # In format 1 the group size is ceil(N / G).
            group_size = -(-self.out_features // self.num_groups)
            self._set_default_config(state_dict, prefix, group_size=group_size)
        else:  # The decoder's weights alone fit any group size.
            state_dict.pop(prefix + "fact_group_size", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_groups={self.num_groups}, num_heads={self.decoder.num_heads}"
        )


class InferenceMLDecoder(InferenceModule, GroupClassifierMixin, Head):
    """The result of `FusedMLDecoder.for_inference()`."""

    @torch.no_grad()
    def __init__(self, head: FusedMLDecoder) -> None:
        super().__init__()
        self.register_source(head)
        self.register_config(head.weight.device, group_size=head.group_size)
        self.in_features, self.out_features = head.in_features, head.out_features
        self.group_size = head.group_size
        self.decoder = copy_for_inference(head.decoder)
        with disable_autocast(head.weight):
            self.residual, self.q = map(nn.Buffer, self.decoder.prepare(head.queries))
        del self.decoder.query_norm, self.decoder.q_proj
        self.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        self.bias = nn.Parameter(head.bias.clone(), requires_grad=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits [B, N], for the inputs of `FusedMLDecoder.forward`."""
        weight = self.weight
        check_features(x, self.in_features, weight)
        compute_logits = GroupClassifier(weight, self.bias, self.group_size)
        return self.decoder.infer(self.residual, self.q, x, mask, compute_logits)

    def _decode_groups(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.decoder.infer(self.residual, self.q, x, mask)


def _initialize_class_weights(weight: Tensor) -> Tensor:
    bound = weight.shape[1] ** -0.5
    return nn.init.uniform_(weight, -bound, bound)
