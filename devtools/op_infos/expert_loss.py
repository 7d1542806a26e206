"""Test sizes and the naive form of `expert_loss`."""

import torch

EDGE_CASES = [
    {"B": 0},
    {"B": 1, "E": 1, "N": 1},
    {"B": 7, "E": 5, "N": 5, "labels": "int32"},
    {"labels": "head"},  # The later experts have no sample.
    {"B": 5, "N": 55, "labels": "mixed"},
    {"E": 4, "labels": "smooth", "starts": (0, 7, 7, 19)},
    {"labels": "one-hot"},
    # Several blocks to a row, and large enough for the CPU to select rows.
    {"B": 4, "E": 2, "N": 4100},
    {"B": 4, "E": 2, "N": 4100, "labels": "mixed"},
]
RANGES = {"B": (1, 8), "E": (1, 4), "N": (4, 300)}
WORKLOADS = [{"B": 256, "E": 3, "N": 8142}, {"B": 64, "E": 8, "N": 8142, "labels": "mixed"}]
INT64_OFFSET_SIZES = {"B": 2**16 + 1, "E": 4, "N": 2**13}
BATCHED = [0]
NOT_APPLICABLE = {
    "test_offsets_past_2_to_the_31": "its last kernel reads every row; see test_experts.py"
}


def naive(logits, targets, starts):
    N = logits.shape[2]
    if targets.ndim == 1:
        targets = targets[:, None] == torch.arange(N, device=targets.device)
    targets = targets.double()
    loss = 0 * logits.sum()
    for e, start in enumerate(starts):
        weights = targets[:, start:].sum(1)
        if weights.sum() > 0:
            z = logits[:, e]
            log_p = z - z.exp().sum(1, keepdim=True).log()
            losses = -(targets * log_p)[:, start:].sum(1)
            if start > 0:
                losses = losses + weights * (z[:, :start] ** 2).mean(1)
            loss = loss + losses.sum() / weights.sum()
    return loss
