"""Test sizes and the naive form of `attention_rollout`."""

import torch

EDGE_CASES = [
    {"B": 0},
    {"B": 1, "L": 1, "H": 1, "T": 1, "d": 1},
    {"B": 1, "H": 1, "T": 131, "d": 55, "row": 130},
    {"B": 1, "L": 3, "d": 96, "mean": True, "residual": 0.5, "row": -1},
    {"B": 1, "H": 1, "T": 70, "d": 128, "residual": 1.0, "row": 66},
    {"B": 1, "scale": -0.7, "row": slice(1, None, 2), "residual": 0.3},
    {"B": 2, "T": 70, "d": 64, "has_lse": True, "row": slice(3, None)},
]
RANGES = {
    "B": (1, 2),
    "L": (1, 3),
    "H": (1, 2),
    "T": (1, 40),
    "d": (2, 100),
    "mean": (0, 1),
    "has_lse": (0, 1),
}
WORKLOADS = [{"B": 16, "H": 12, "T": 1370, "d": 64}, {"B": 1, "H": 16, "T": 257, "d": 88}]
INT64_OFFSET_SIZES = {"B": 2**14 + 1, "L": 1, "H": 8, "T": 128, "d": 128}
BATCHED = [0, 1, 2, 3]


def naive(queries, keys, lse=None, scale=None, row=0, heads="each", residual=0.0):
    product = identity = torch.eye(queries[0].shape[2]).to(queries[0])
    for q, k in zip(queries, keys, strict=True):
        attention = (q @ k.mT * (scale or q.shape[3] ** -0.5)).softmax(-1)
        if heads == "mean":
            attention = attention.mean(1)
        product = ((1 - residual) * attention + residual * identity) @ product
    rows = product[..., row, :].detach()
    return rows.mean(-2) if isinstance(row, slice) else rows
