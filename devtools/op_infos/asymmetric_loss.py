import torch

EDGE_CASES = [
    {"B": 0},
    {"B": 1, "N": 1},
    {"N": 1100, "reduction": "sum", "labels": "bool"},
    {"reduction": "mean", "labels": "int", "gamma_pos": 0, "clip": None},
    {"labels": "soft", "gamma_neg": 2.5, "gamma_pos": 0.5, "weighted": True},
    {"gamma_neg": 0, "gamma_pos": 0, "smoothing": 0.1, "eps": 0.1},
    {"reduction": "batchmean", "disable_torch_grad_focal_loss": True, "weighted": True},
    {"labels": "ids", "reduction": "sum"},
    {"labels": "partial", "reduction": "mean"},
    {"labels": "partial", "smoothing": 0.1},
    # From here on, large enough for the CPU's chunked path.
    {"N": 3000, "reduction": "batchmean", "labels": "ids", "weighted": True},
    {"N": 3000, "reduction": "mean", "labels": "partial", "gamma_neg": 1, "clip": 0, "eps": 0.01},
    {"N": 3000, "reduction": "sum", "labels": "soft", "disable_torch_grad_focal_loss": True},
]
RANGES = {"B": (1, 20), "N": (1, 300), "gamma_neg": (0, 5), "gamma_pos": (0, 2), "weighted": (0, 1)}
WORKLOADS = [
    {"B": 256, "N": 9605, "reduction": "batchmean"},
    {"B": 64, "N": 80, "reduction": "batchmean", "labels": "ids", "weighted": True},
]
INT64_OFFSET_SIZES = {"B": 2**17 + 1, "N": 2**14, "reduction": "sum", "labels": "ids"}
BATCHED = [0]


def naive(
    x,
    targets=None,
    positives=None,
    gamma_neg=4,
    gamma_pos=1,
    clip=0.05,
    eps=1e-8,
    smoothing=0.0,
    disable_torch_grad_focal_loss=False,
    reduction="batchmean",
    weight=1.0,
    pos_weight=1.0,
    ignore_index=None,
):
    if positives is not None:
        targets = (positives[:, :, None] == torch.arange(x.shape[1], device=x.device)).any(1)
    loss_mask = targets.double() != (2 if ignore_index is None else ignore_index)
    y = targets.double() * loss_mask * (1 - smoothing) + smoothing / 2
    p = 1 / (1 + (-x).exp())
    n = (1 - p + (clip or 0)).clamp(max=1)
    focal_weight = (1 - p * y - n * (1 - y)) ** (gamma_pos * y + gamma_neg * (1 - y))
    focal_weight = focal_weight.detach() if disable_torch_grad_focal_loss else focal_weight
    log_likelihood = pos_weight * y * p.clamp(min=eps).log() + (1 - y) * n.clamp(min=eps).log()
    loss = -log_likelihood * focal_weight * weight * loss_mask
    divisors = {"sum": 1, "batchmean": max(len(x), 1), "mean": loss_mask.sum().clamp(min=1)}
    return loss if reduction == "none" else loss.sum() / divisors[reduction]
