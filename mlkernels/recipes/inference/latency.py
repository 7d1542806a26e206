"""The latency of a whole model, as `mlkernels compare` and the benchmark report measure it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from mlkernels.utils.timing import Samples, Timer

_IMAGE_SHAPE = 375, 500, 3
_MIN_ROUNDS = 7


def measure_latencies(models: Mapping[str, Any], timer: Timer | None = None) -> dict[str, Samples]:
    """Time the prediction for one decoded 500 × 375 image: preprocessing, backbone and head.

    Args:
        models: By name, anything with `predict(image)`, such as a `Classifier`. They run on their
            own devices, in interleaved rounds, after one call each to warm up.
        timer: The clock and the minimum duration.

    Returns:
        The timings by name. Their `median` is the latency in seconds.
    """
    timer = timer or Timer(torch.device("cpu"))  # `predict` returns on the CPU, so it synchronizes.
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=_IMAGE_SHAPE, dtype="u1"))
    calls = {name: partial(model.predict, image) for name, model in models.items()}
    for call in calls.values():
        call()
    return replace(timer, min_rounds=max(timer.min_rounds, _MIN_ROUNDS)).measure_interleaved(calls)
