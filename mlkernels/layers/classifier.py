"""The grouped linear classifier that follows the decoder."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlkernels.layers.features import check_features
from mlkernels.ops.unchecked import group_linear
from mlkernels.utils.validation import check_size

_TOPK_BLOCK_SIZE = 2**15  # The classes whose logits `compute_topk` holds at a time.


@dataclass(slots=True)
class GroupClassifier:
    """The arguments of `group_linear`, as a function of a block of decoded queries."""

    weight: Tensor
    bias: Tensor
    group_size: int

    def __call__(self, h: Tensor, query_slice: slice) -> Tensor:
        """Return the logits of the classes of `h` [B, len(query_slice), D]."""
        weight, bias, group_size = self.weight, self.bias, self.group_size
        if query_slice.stop is not None:
            classes = slice(query_slice.start * group_size, query_slice.stop * group_size)
            weight, bias = weight[classes], bias[classes]
        return group_linear(h, weight, bias, group_size=group_size)


class GroupClassifierMixin(nn.Module):
    """A head whose logits are `group_linear(self._decode_groups(x, mask), weight, bias)`."""

    in_features: int
    out_features: int
    weight: Tensor
    bias: Any  # `nn.Linear` declares another type.

    def _decode_groups(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Return one vector for each group of classes, [B, G, D], for validated features."""
        raise NotImplementedError

    def _get_group_size(self) -> int:
        return getattr(self, "group_size", self.out_features)

    @torch.no_grad()
    def topk(self, x: Tensor, k: int, mask: Tensor | None = None) -> torch.return_types.topk:
        """Return `torch.topk(self(x, mask), k)` without a gradient, and without all logits at once.

        Args:
            x: The features, as in `forward`.
            k: The number of classes for each image.
            mask: As in `forward`.

        Returns:
            `values` [B, k], the largest logits in descending order, and their class `indices`.
        """
        check_features(x, self.in_features, self.weight)
        self._check_k(k)
        h = self._decode_groups(x, mask)
        return compute_topk(h, self.weight, self.bias, self._get_group_size(), 0, k)

    def _check_k(self, k: int) -> None:
        check_size("k", k)
        if k > self.out_features:
            raise ValueError(f"k must be at most the class count {self.out_features}, got {k}")


def compute_logits(h: Tensor, weight: Tensor, bias: Tensor, group_size: int, start: int) -> Tensor:
    """Return the logits of the classes from `start` on, which may begin inside a group.

    Args:
        h: [B, G, D], the vectors of exactly the groups that contain these classes.
        weight: [M, D], the rows of these classes.
        bias: [M].
        group_size: The number of classes in a whole group.
        start: The index of the first class.
    """
    if h.shape[1] == 1:
        return F.linear(h[:, 0], weight, bias)
    leading_count = -start % group_size
    if leading_count == 0:
        return group_linear(h, weight, bias, group_size=group_size)
    sizes = [leading_count, len(weight) - leading_count]
    parts = zip(
        h.split([1, h.shape[1] - 1], 1), weight.split(sizes), bias.split(sizes), strict=True
    )
    return torch.cat([compute_logits(*part, group_size, 0) for part in parts], 1)


def compute_topk(
    h: Tensor, weight: Tensor, bias: Tensor, group_size: int, start: int, k: int
) -> torch.return_types.topk:
    """Return the `k` largest values of `compute_logits`, and their class indices."""
    block_size, candidates = max(_TOPK_BLOCK_SIZE, 8 * k), []
    if group_size < block_size:
        block_size -= block_size % group_size  # Whole groups are one matmul.
    for offset in range(0, len(weight), block_size):
        rows = slice(offset, min(offset + block_size, len(weight)))
        first, last = ((start + row) // group_size for row in (rows.start, rows.stop - 1))
        groups = h.narrow(1, first - start // group_size, last - first + 1)
        logits = compute_logits(groups, weight[rows], bias[rows], group_size, start + offset)
        values, indices = logits.topk(min(k, logits.shape[1]))
        candidates.append((values, indices + (start + offset)))
    values, indices = (torch.cat(tensors, 1) for tensors in zip(*candidates, strict=True))
    values, positions = values.topk(k)
    return torch.return_types.topk((values, indices.gather(1, positions)))
