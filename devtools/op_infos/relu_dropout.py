EDGE_CASES = [{"B": 0}, {"B": 1, "D": 1}, {"D": 2049}]
RANGES = {"B": (1, 9), "D": (1, 700)}
WORKLOADS = [{"B": 64 * 197, "D": 2048, "p": 0.1}, {"B": 64 * 20, "D": 340, "p": 0.1}]
INT64_OFFSET_SIZES = {"B": 2**20 + 1, "D": 2048}
BATCHED = [0]


def naive(x, p, factor=1.0):
    return x * (x > 0) * factor
