"""Test sizes and the naive form of `set_loss`."""

import torch

from devtools.detection import compute_iou_and_giou

ALPHA_GAMMA = {
    "softmax": (None, None),
    "focal": (0.25, 2),
    "varifocal": (0.75, 2),
    "iou_aware": (0.25, 2),
    "matchability": (1, 1.5),
}
EDGE_CASES = [
    {"B": 0},
    {"Q": 0},
    {"L": 1, "M": 0, "loss_index": 0},
    {"L": 1, "B": 1, "Q": 1, "C": 2, "M": 1},
    {"L": 1, "B": 1, "Q": 35, "C": 40, "loss_index": 0, "groups": 2},
    {"B": 1, "loss_index": 2, "has_box_match": True},
    {"L": 1, "B": 2, "loss_index": 3, "alpha": 0.4, "gamma": 0.5, "groups": 1},
    {"L": 1, "B": 2, "C": 40, "loss_index": 4},
]
RANGES = {"L": (1, 2), "B": (1, 2), "Q": (1, 40), "C": (2, 70), "M": (1, 9), "loss_index": (0, 4)}
WORKLOADS = [
    {"L": 6, "B": 16, "Q": 300, "C": 80, "M": 20, "loss_index": 3, "has_box_match": True},
    {"L": 6, "B": 16, "Q": 100, "C": 92, "M": 50, "loss_index": 0, "groups": 1},
]
INT64_OFFSET_SIZES = {"L": 1, "B": 2**9 + 1, "Q": 2**10, "C": 2**12, "M": 2}
BATCHED = []  # The result is summed over the batch.


def naive(logits, boxes, targets, match, box_match, classification, groups=None, **options):
    labels, target_boxes, counts = targets
    alpha, gamma = ALPHA_GAMMA[classification]
    alpha, gamma = options.get("alpha", alpha), options.get("gamma", gamma)

    def get_pairs(predicted, match):
        images, queries = (match >= 0).nonzero().T
        slots = match[images, queries]
        expected = target_boxes[images, slots].to(predicted.dtype)
        return (images, queries, labels[images, slots]), predicted[images, queries], expected

    rows = []
    for x, layer_boxes, layer_match in zip(logits, boxes, match, strict=True):
        index, predicted, expected = get_pairs(layer_boxes, layer_match)
        count = max(len(expected) if groups is None else groups * counts.sum().item(), 1)
        y, q = (torch.zeros(x.shape, dtype=x.dtype, device=x.device) for _ in range(2))
        y[index] = 1
        q = q.index_put(index, compute_iou_and_giou(predicted, expected)[0].detach())
        if classification == "softmax":
            y[..., -1] = 0.1 * (layer_match < 0).to(x.dtype)
            losses = y * (x.exp().sum(2, keepdim=True).log() - x) / max(y.sum().item(), 0.1)
        else:
            losses = _compute_sigmoid_losses(x, y, q, classification, alpha, gamma) / count
        if box_match is not None:
            _, predicted, expected = get_pairs(layer_boxes, box_match)
            count = max(len(expected), 1)
        l1 = (predicted - expected).abs().sum() / count
        giou = (1 - compute_iou_and_giou(predicted, expected)[1]).sum() / count
        rows.append(torch.stack([losses.sum() + 5 * l1 + 2 * giou, losses.sum(), l1, giou]))
    return torch.stack(rows)


def _compute_sigmoid_losses(x, y, q, classification, alpha, gamma):
    """`y` is one-hot, and `q` is the IoU where `y` is 1."""
    p = 1 / (1 + (-x).exp())
    if classification == "focal":
        positive, negative = alpha * (1 - p) ** gamma * y, (1 - alpha) * p**gamma * (1 - y)
    elif classification == "varifocal":
        positive, negative = q * q, q * (1 - q) + alpha * p.detach() ** gamma * (1 - y)
    elif classification == "matchability":
        positive = q**gamma
        negative = y - positive + alpha * p.detach() ** gamma * (1 - y)
    else:
        positive = y * (p.detach() ** alpha * q ** (1 - alpha)).clamp(min=0.01)
        negative = y - positive + p**gamma * (1 - y)
    return -positive * p.log() - negative * (1 - p).log()
