"""Test sizes and the naive form of `matching_cost`."""

from devtools.detection import compute_iou_and_giou

EDGE_CASES = [
    {"B": 0},
    {"Q": 0},
    {"M": 0},
    {"L": 1, "B": 1, "Q": 1, "C": 1, "M": 1},
    {"L": 1, "B": 2, "Q": 35, "C": 70, "M": 18},
    {"B": 2, "groups": 2, "use_softmax": False, "alpha": 0.4, "gamma": 1.5, "class_cost": 2},
]
RANGES = {"L": (1, 2), "B": (1, 2), "Q": (1, 40), "C": (1, 90), "M": (1, 20), "use_softmax": (0, 1)}
WORKLOADS = [
    {"L": 6, "B": 16, "Q": 300, "C": 80, "M": 20, "use_softmax": False},
    {"L": 6, "B": 16, "Q": 100, "C": 92, "M": 50},
]
INT64_OFFSET_SIZES = {"L": 1, "B": 2**13 + 1, "Q": 64, "C": 2**12, "M": 2, "use_softmax": False}
BATCHED = []  # The batch is the second dimension of the inputs.


def naive(logits, boxes, targets, groups, use_softmax, class_cost=1, alpha=0.25, gamma=2):
    (L, B, Q, _), (labels, target_boxes, counts) = logits.shape, targets
    cost = logits.new_zeros(B, L, Q, labels.shape[1])
    for image, count in enumerate(counts.tolist()):
        x, predicted = logits[:, image].detach(), boxes[:, image, :, None].detach()
        expected = target_boxes[image, :count].to(x.dtype)
        p = (x.softmax(2) if use_softmax else x.sigmoid())[..., labels[image, :count]]
        positive = alpha * (1 - p) ** gamma * -(p + 1e-8).log()
        negative = (1 - alpha) * p**gamma * -(1 - p + 1e-8).log()
        cost[image, ..., :count] = (
            class_cost * (-p if use_softmax else positive - negative)
            + 5 * (predicted - expected).abs().sum(3)
            + 2 * (1 - compute_iou_and_giou(predicted, expected)[1])
        )
    return cost.unflatten(2, (groups, Q // groups))
