"""Geometry of cxcywh boxes. Coordinates are the first dimension, and the others broadcast."""

import torch
from torch import Tensor


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection over union [...] of boxes [4, ...], or 0 where both are empty."""
    intersection, union, _ = _compute_areas(a, b, (a - b).abs())
    return intersection / replace_zeros(union)


def compute_box_losses(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the L1 distance [...] and 1 - GIoU [...] of boxes [4, ...].

    torchvision's GIoU is NaN for two boxes of zero area, and its loss synchronizes with the host.
    """
    distances = (a - b).abs()
    intersection, union, hull = _compute_areas(a, b, distances)
    giou_loss = 2 - intersection / replace_zeros(union) - union / replace_zeros(hull)
    return distances.sum(0), giou_loss


def replace_zeros(denominator: Tensor) -> Tensor:
    """Replace zeros in `denominator` with 1 to avoid 0 / 0; other values are unchanged."""
    return denominator + (denominator == 0)


def _compute_areas(a: Tensor, b: Tensor, distances: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the areas of the intersection, the union and the smallest enclosing box.

    On each axis, two intervals overlap by their mean size minus `spread`, and span it plus that.
    """
    center_distance, size_distance = distances.chunk(2)
    spread = torch.maximum(center_distance, 0.5 * size_distance)
    size_a, size_b = a[2:], b[2:]
    size_sum = size_a + size_b
    intersection = _compute_area(spread.sub(size_sum, alpha=0.5).clamp(max=0))
    union = _compute_area(size_a) + _compute_area(size_b) - intersection
    return intersection, union, _compute_area(spread.add(size_sum, alpha=0.5))


def _compute_area(size: Tensor) -> Tensor:
    width, height = size.unbind()  # The backward pass of `prod` synchronizes with the host.
    return width * height
