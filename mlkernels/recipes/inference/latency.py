"""The latency of a whole model, as `mlkernels compare` and the benchmark report measure it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.inference.predictor import Predictor
from mlkernels.recipes.inference.torch_predictor import TorchPredictor, prepare_for_inference
from mlkernels.utils.timing import Samples, Timer

_IMAGE_SHAPE = 375, 500, 3
_MIN_ROUNDS = 5


def measure_latencies(
    models: Mapping[str, Classifier | Predictor], timer: Timer | None = None
) -> dict[str, Samples]:
    """Time the prediction for one decoded 500 × 375 image: preprocessing, backbone and head.

    Args:
        models: The models by name. They run as in `mlkernels predict`, on their own devices, in
            interleaved rounds, after one call each to warm up.
        timer: The clock and the minimum duration.

    Returns:
        The timings by name. Their `median` is the latency in seconds.
    """
    timer = timer or Timer(torch.device("cpu"))  # Copying a result to the CPU synchronizes.
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=_IMAGE_SHAPE, dtype="u1"))
    calls = {name: partial(_predict_image, _to_predictor(m), image) for name, m in models.items()}
    for call in calls.values():
        call()
    return replace(timer, min_rounds=max(timer.min_rounds, _MIN_ROUNDS)).measure_interleaved(calls)


def _to_predictor(model: Classifier | Predictor) -> Predictor:
    if isinstance(model, Predictor):
        return model
    return TorchPredictor.from_classifier(replace(model, model=prepare_for_inference(model.model)))


def _predict_image(predictor: Predictor, image: Image.Image) -> np.ndarray:
    return predictor.compute_probabilities([np.asarray(predictor.preprocessing.read(image))])
