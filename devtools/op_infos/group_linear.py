import torch

EDGE_CASES = [
    {"B": 0},
    {"B": 1, "G": 1, "N": 1, "D": 1},
    {"G": 4, "N": 5},  # The last group is empty.
    {"G": 7, "N": 3},
    {"G": 5, "N": 23, "D": 55, "bias": False},
    {"B": 18, "G": 7, "N": 7, "D": 330},
    {"B": 0, "G": 7, "N": 7},
    {"B": 70, "G": 2, "N": 150, "D": 96},
    {"B": 2, "G": 1, "N": 600, "D": 16},  # The input's gradient is split.
    {"G": 5, "N": 5, "group_size": 3},  # N = G, yet the groups are not single classes.
    {"G": 2, "N": 7, "group_size": 9},
]
RANGES = {"B": (1, 40), "G": (1, 6), "N": (1, 80), "D": (1, 80)}
WORKLOADS = [
    {"B": 64, "G": 197, "N": 9605, "D": 768},
    {"B": 1, "G": 100, "N": 1_000_000, "D": 768},
    {"B": 256, "G": 80, "N": 80, "D": 768},
]
INT64_OFFSET_SIZES = {"B": 64, "G": 2**17 + 1, "N": 2**18 + 2, "D": 256}
BATCHED = [0]


def naive(h, weight, bias, group_size=None):
    size = group_size or -(-len(weight) // h.shape[1])
    logits = (h[:, torch.arange(len(weight)) // size] * weight).sum(-1)
    return logits if bias is None else logits + bias
