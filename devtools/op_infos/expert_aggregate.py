"""Test sizes and the naive form of `expert_aggregate`."""

import torch

EDGE_CASES = [
    {"B": 0},
    {"B": 1, "E": 1, "N": 1, "D": 1},
    {"E": 5, "N": 5, "D": 55},
    {"B": 70, "E": 2, "N": 45, "D": 96},
    {"B": 2, "E": 4, "N": 50, "D": 330, "starts": (0, 16, 16, 49)},
]
RANGES = {"B": (1, 40), "E": (1, 5), "N": (5, 70), "D": (1, 80)}
WORKLOADS = [{"B": 256, "E": 3, "N": 8142, "D": 2048}, {"B": 1, "E": 8, "N": 100, "D": 512}]
INT64_OFFSET_SIZES = {"B": 2, "E": 3, "N": 2**22 + 1, "D": 256}
BATCHED = [0]
NOT_APPLICABLE = {
    "test_offsets_past_2_to_the_31": "its backward is PyTorch's; test_experts.py checks the kernel"
}


def naive(features, weight, bias, scale, starts):
    logits = scale * ((features[:, :, None] * weight).sum(-1) + bias)
    columns = [
        logits[:, [e for e, start in enumerate(starts) if start <= c], c].mean(1)
        for c in range(weight.shape[1])
    ]
    return torch.stack(columns, 1)
