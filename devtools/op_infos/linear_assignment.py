import torch
from scipy.optimize import linear_sum_assignment

EDGE_CASES = [
    {"B": 0},
    {"Q": 0},
    {"M": 0},
    {"B": 1, "Q": 1, "M": 1, "ragged": False},
    {"Q": 4, "M": 35},
    {"Q": 6, "M": 6, "ragged": False},
    {"Q": 130, "M": 3},
]
RANGES = {"B": (1, 3), "Q": (1, 40), "M": (1, 8), "ragged": (0, 1)}
WORKLOADS = [
    {"B": 64, "Q": 100, "M": 50},
    {"B": 16, "Q": 900, "M": 300, "ragged": False},
    {"B": 2, "Q": 4096, "M": 100},
]
INT64_OFFSET_SIZES = {"B": 2**19 + 1, "Q": 1024, "M": 4, "ragged": False}
BATCHED = [0]
NOT_APPLICABLE = {"test_export_holds_aten_operators_only": "ATen has no assignment solver"}


def naive(cost, counts=None):
    match = torch.full(cost.shape[:2], -1)
    for b, matrix in enumerate(cost.detach().cpu()):
        count = None if counts is None else int(counts[b])
        rows, columns = linear_sum_assignment(matrix[:, :count].numpy())
        match[b, rows] = torch.from_numpy(columns)
    return match.to(cost.device)
