EDGE_CASES = [
    {"B": 0},
    {"B": 0, "residual": 1},
    {"B": 1, "G": 1, "D": 1},
    {"D": 55, "residual": 1},
    {"D": 330, "residual": 2},
    {"B": 1, "G": 2, "D": 4096},
]
RANGES = {"B": (1, 4), "G": (1, 5), "D": (8, 400), "residual": (0, 2)}
WORKLOADS = [
    {"B": 64, "G": 197, "D": 768, "residual": 1, "p": 0.1},
    {"B": 1, "G": 404, "D": 2048},
]
INT64_OFFSET_SIZES = {"B": 2**19 + 1, "G": 1, "D": 4096}
BATCHED = [0, 1]


def naive(x, residual, weight, bias, eps=1e-5, dropout_p=0.0, factor=1.0):
    summed = residual + x * factor
    centered = summed - summed.mean(-1, keepdim=True)
    return centered / (centered.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias
