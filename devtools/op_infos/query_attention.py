EDGE_CASES = [
    {"B": 0},
    {"B": 1, "G": 1, "S": 1, "H": 1, "d": 1},
    {"B": 1, "G": 20, "S": 70, "H": 1, "d": 96},
    {"G": 3, "S": 70, "H": 1, "d": 55, "masked": True},
    {"B": 1, "G": 70, "S": 5, "H": 1, "d": 128},
]
RANGES = {"B": (1, 3), "G": (1, 20), "S": (1, 40), "H": (1, 2), "d": (2, 100), "masked": (0, 1)}
WORKLOADS = [
    {"B": 64, "G": 197, "S": 49, "H": 8, "d": 96, "p": 0.1},
    {"B": 1, "G": 80, "S": 196, "H": 8, "d": 96, "masked": True},
    {"B": 64, "G": 512, "S": 196, "H": 8, "d": 128, "p": 0.1},
]
INT64_OFFSET_SIZES = {"B": 2**14 + 1, "G": 1, "S": 128, "H": 8, "d": 128}
BATCHED = [1, 2]


def naive(q, k, v, mask=None, dropout_p=0.0, factor=1.0):
    weights = (q[None, :, None] * k[:, None]).sum(-1).div(q.shape[2] ** 0.5).exp()  # [B, G, S, H]
    if mask is not None:
        weights = weights * mask[:, None, :, None]
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-100)
    return ((weights * factor)[..., None] * v[:, None]).sum(2)
