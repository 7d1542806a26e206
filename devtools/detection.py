"""Textbook box formulas for the detection ops."""


def compute_iou_and_giou(a, b):
    """Return the IoU and GIoU of cxcywh boxes [..., 4] that broadcast, from their corners."""
    a_low, a_high = a[..., :2] - a[..., 2:] / 2, a[..., :2] + a[..., 2:] / 2
    b_low, b_high = b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
    inner = (a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0)
    outer = a_high.maximum(b_high) - a_low.minimum(b_low)
    intersection, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1]
    union = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - intersection
    return intersection / union, intersection / union - (hull - union) / hull
