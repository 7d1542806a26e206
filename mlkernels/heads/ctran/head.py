"""The C-Tran head."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlkernels.heads.base import Head, HeadOutput, insert_rows, reset_layers
from mlkernels.heads.checkpoint import Checkpoint, materialize_and_load
from mlkernels.heads.ctran import checkpoints
from mlkernels.heads.ctran.encoder import EncoderLayer, TokenEmbedding, initialize_embedding
from mlkernels.heads.ctran.inference import InferenceCTran
from mlkernels.heads.ctran.labels import (
    compute_masked_loss,
    convert_known,
    convert_labels,
    sample_states,
)
from mlkernels.layers.features import check_features
from mlkernels.ops.unchecked import group_linear
from mlkernels.utils.distributed import should_communicate
from mlkernels.utils.validation import check_probability, check_size

MAX_LABELS = 2**16  # Self-attention is quadratic in the number of labels.


class CTranHead(Head):
    """A multi-label head that takes the labels that are already known as an input.

    Args:
        in_features: The number of channels C of the backbone's features.
        num_classes: The number of logits N.
        embed_dim: The transformer's embedding size, to which the features are projected. By
            default it is `in_features`, with no projection.
        num_layers: The number of encoder layers.
        num_heads: The number of attention heads.
        dropout: The probability of every dropout in the layers.
        num_extra_labels: The number of labels, after the classes, that can be known but have no
            logit. L is N + `num_extra_labels`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        embed_dim: int | None = None,
        num_layers: int = 3,
        num_heads: int = 4,
        dropout: float = 0.1,
        num_extra_labels: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        embed_dim = in_features if embed_dim is None else embed_dim
        check_size("in_features", in_features)
        check_size("num_classes", num_classes)
        check_size("embed_dim", embed_dim)
        check_size("num_layers", num_layers)
        check_size("num_heads", num_heads)
        check_size("num_extra_labels", num_extra_labels, minimum=0)
        check_probability("dropout", dropout)
        if embed_dim % num_heads:
            raise ValueError(
                f"embed_dim {embed_dim} (by default in_features) must be a multiple of "
                f"num_heads {num_heads}"
            )
        _check_label_count(num_classes + num_extra_labels)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_features, self.num_heads, self.dropout = in_features, num_heads, dropout
        self.grad_checkpointing = False
        self.tokens = TokenEmbedding(
            in_features, embed_dim, num_classes + num_extra_labels, **factory
        )
        self.layers = nn.Sequential(
            *(EncoderLayer(embed_dim, num_heads, dropout, **factory) for _ in range(num_layers))
        )
        self._set_label_counts(int(num_classes), int(num_extra_labels))
        self.weight = nn.Parameter(torch.empty(num_classes, embed_dim, **factory))
        self.bias = nn.Parameter(torch.zeros(num_classes, **factory))
        initialize_embedding(self.weight)
        self.register_config(device, num_heads=num_heads, num_layers=num_layers)

    def _set_label_counts(self, num_classes: int, num_extra_labels: int) -> None:
        self.out_features, self.num_extra_labels = num_classes, num_extra_labels
        self.num_labels = num_classes + num_extra_labels
        last_layer: Any = self.layers[-1]  # Only its class tokens reach the logits.
        last_layer.query_slice = slice(-self.num_labels, -num_extra_labels or None)

    def reset_parameters(self) -> None:
        """Reinitialize all parameters."""
        reset_layers(self)
        initialize_embedding(self.weight)
        nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor, known: Tensor | None = None, *, labels: Tensor | None = None
    ) -> Tensor | HeadOutput:
        """Compute the logits, and with `labels` the loss on the unknown classes.

        Args:
            x: A feature map [B, C, h, w], tokens [B, S, C] or pooled features [B, C].
            known: [B, L], with -1 for an unknown label, 0 for absent and 1 for present. By
                default all are unknown, except that training mode reveals some of `labels`.
            labels: Targets [B, N] or [B, L], from 0 to 1. One of -1 is not annotated: it is never
                revealed and has no loss.

        Returns:
            The logits [B, N], or with `labels` a `HeadOutput`.
        """
        check_features(x, self.in_features, self.weight)
        if labels is None:
            return self._compute_logits(x, convert_known(known, x, self.num_labels))
        targets = convert_labels(labels, x, self.out_features, self.num_labels)
        if self.training and known is None:
            states = sample_states(targets, self.out_features, self.num_labels)
        else:
            states = convert_known(known, x, self.num_labels)
        logits = self._compute_logits(x, states)
        loss = compute_masked_loss(logits, targets, states, should_communicate(self.training))
        return HeadOutput(loss, logits)

    def _compute_logits(self, x: Tensor, states: Tensor) -> Tensor:
        tokens = self.tokens(x, states)
        if self.grad_checkpointing and torch.is_grad_enabled():
            for layer in self.layers:
                tokens = checkpoint(layer, tokens, use_reentrant=False)
        else:
            tokens = self.layers(tokens)
        return group_linear(tokens, self.weight, self.bias, group_size=1)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each encoder layer in backward, to reduce peak memory."""
        self.grad_checkpointing = enable

    @torch.no_grad()
    def add_classes(self, count: int) -> Self:
        """Append `count` newly initialized classes in place, before the extra labels.

        Existing classes keep their weights and indices. Their logits shift, because every token
        also attends to the new labels. The grown parameters are new tensors: create the optimizer
        and any DDP wrapper afterwards.

        Returns:
            This head.
        """
        check_size("count", count, minimum=0)
        _check_label_count(self.num_labels + count)
        embedding, index = self.tokens.label_embedding, self.out_features
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(
                f"tokens.label_embedding is a {type(embedding).__module__} layer, expected "
                "nn.Embedding; merge its adapter before add_classes"
            )
        rows = initialize_embedding(self.weight.new_empty(2 * count, self.weight.shape[1]))
        embedding.weight = insert_rows(embedding.weight, rows[:count], index)
        embedding.num_embeddings += int(count)
        self.weight = insert_rows(self.weight, rows[count:], index)
        self.bias = insert_rows(self.bias, self.bias.new_zeros(count), index)
        self._set_label_counts(index + int(count), self.num_extra_labels)
        return self

    def class_attention(self, x: Tensor, known: Tensor | None = None) -> Tensor:
        """Return each class's last-layer attention over the image tokens, [B, N, S].

        The inputs are those of `forward`. Heads are averaged, and attention to labels is
        excluded, so that each row sums to 1.
        """
        check_features(x, self.in_features, self.weight)
        tokens = self.tokens(x, convert_known(known, x, self.num_labels))
        last_layer: Any = self.layers[-1]
        image_token_count = tokens.shape[1] - self.num_labels
        return last_layer.compute_image_attention(self.layers[:-1](tokens), image_token_count)

    def for_inference(self) -> nn.Module:
        """Return a frozen copy with precomputed label tokens, called as `copy(x, known=None)`."""
        return InferenceCTran(self).eval()

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return JSON-serializable keywords that construct a head of the same architecture."""
        return {
            "in_features": int(self.in_features),
            "num_classes": self.out_features,
            "embed_dim": self.weight.shape[1],
            "num_layers": len(self.layers),
            "num_heads": int(self.num_heads),
            "dropout": float(self.dropout),
            "num_extra_labels": self.num_extra_labels,
        }

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any],
        num_heads: int | None = None,
        *,
        num_layers: int | None = None,
        use_lmt: bool = True,
        **options: Any,
    ) -> Self:
        """Build a head from a checkpoint in this library's or the authors' layout.

        Args:
            state: The checkpoint. The head's keys may have any prefix.
            num_heads: For the authors' layout, which does not store it; by default 4.
            num_layers: The expected number of layers, for a checkpoint that does not store it.
                By default it is counted from the keys, which cannot reveal a missing last layer.
            use_lmt: False for an authors' checkpoint that was trained without label masks.
            **options: `dropout`, `device` and `dtype`.

        Returns:
            A head with copies of the weights, by default on their device and in their dtype.
        """
        source = Checkpoint.find(state, checkpoints.NATIVE_KEY, checkpoints.UPSTREAM_KEY)
        head = cls(
            num_heads=source.get_config("num_heads", num_heads, 4),
            **checkpoints.get_sizes(source, num_layers),
            **{**options, "device": "meta"},
        )
        if source.anchor == checkpoints.NATIVE_KEY:
            weights = source.get_native_weights(head, optional_config=["num_layers"])
        else:
            weights = checkpoints.convert_weights(source, len(head.layers), use_lmt)
        return materialize_and_load(head, weights, **options)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self._set_default_config(state_dict, prefix, num_layers=len(self.layers))  # For format 1.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"num_extra_labels={self.num_extra_labels}, num_heads={self.num_heads}"
        )


def _check_label_count(num_labels: int) -> None:
    if num_labels > MAX_LABELS:
        raise ValueError(
            f"CTranHead takes at most {MAX_LABELS:,} labels, got {num_labels:,}: its cost is "
            "quadratic in their number. FusedMLDecoder supports millions."
        )
