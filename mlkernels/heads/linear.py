"""A linear classifier on mean-pooled features."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlkernels.layers.classifier import GroupClassifierMixin
from mlkernels.layers.features import as_tokens, check_features
from mlkernels.utils.validation import check_shapes, check_size


class LinearHead(GroupClassifierMixin, nn.Linear):
    """`nn.Linear` on the mean of the spatial features.

    Args:
        in_features: The number of backbone channels.
        num_classes: The number of logits.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_size("in_features", in_features)
        check_size("num_classes", num_classes)
        super().__init__(in_features, num_classes, device=device, dtype=dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the logits.

        Args:
            x: A map `[B, C, h, w]`, tokens `[B, S, C]` or pooled features `[B, C]`.
            mask: Bool `[B, S]`, False for padding tokens, which the mean excludes.

        Returns:
            Logits `[B, N]`.
        """
        check_features(x, self.in_features, self.weight)
        return super().forward(_pool_features(x, mask))

    def _decode_groups(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return _pool_features(x, mask)[:, None]  # All classes are one group.

    def class_attention(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute class activation maps: the positive contribution of each token to each logit.

        Args:
            x: As in `forward`.
            mask: As in `forward`.

        Returns:
            `[B, N, S]`. Each row sums to 1, and is uniform if no contribution is positive.
        """
        check_features(x, self.in_features, self.weight)
        tokens = as_tokens(x) if mask is None else _zero_padding(as_tokens(x), mask)
        scores = (self.weight @ tokens.mT).relu().float()
        uniform = 1.0 if mask is None else mask[:, None].float()
        scores = torch.where(scores.sum(2, keepdim=True) == 0, uniform, scores)
        return nn.functional.normalize(scores, p=1, dim=2, eps=1e-30).to(x.dtype)

    @torch.no_grad()
    def add_classes(self, count: int) -> Self:
        """Append `count` newly initialized classes in place, and return the head."""
        check_size("count", count)
        check_size("num_classes + count", self.out_features + count)
        added = nn.Linear(
            self.in_features, count, device=self.weight.device, dtype=self.weight.dtype
        )
        for name, old in list(self.named_parameters(recurse=False)):
            rows = torch.cat([old, added.get_parameter(name)])
            setattr(self, name, nn.Parameter(rows, old.requires_grad))
        self.out_features += count
        return self

    def for_inference(self) -> nn.Module:
        """Return a frozen copy in eval mode."""
        return deepcopy(self).eval().requires_grad_(False)

    def get_constructor_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that construct a head of this architecture."""
        return {"in_features": self.in_features, "num_classes": self.out_features}


def _pool_features(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x if x.ndim == 2 else x.mean((2, 3) if x.ndim == 4 else 1)
    mean = _zero_padding(as_tokens(x), mask).mean(1)  # A sum can overflow in float16.
    scale = mask.shape[1] / mask.sum(1, keepdim=True).clamp(min=1)
    return mean * scale.to(mean.dtype)


def _zero_padding(tokens: Tensor, mask: Tensor) -> Tensor:
    check_shapes("LinearHead", x=(tokens, "B S C"), mask=(mask, "B S"))
    if mask.dtype != torch.bool:
        raise TypeError(f"LinearHead: mask must be torch.bool, got {mask.dtype}")
    return tokens.masked_fill(~mask[..., None], 0)
