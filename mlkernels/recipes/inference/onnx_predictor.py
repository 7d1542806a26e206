"""The prediction loop's onnxruntime runtime, and the metadata that makes a file self-contained."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.predictor import Predictor

if TYPE_CHECKING:
    from mlkernels.recipes.inference.classifier import Classifier

INPUT_NAME, OUTPUT_NAME = "pixels", "probabilities"


class OnnxPredictor(Predictor):
    """Runs a file from `mlkernels export` on the CPU.

    Raises:
        InputError: `path` is not such a file.
    """

    worker_batch_size = 1

    def __init__(self, path: Path | str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The workers call one session concurrently.
        try:
            self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exception types have no common base.
            raise InputError(f"Cannot load {path}: {error}") from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        try:
            class_names, multi_label, thresholds, description = (
                json.loads(metadata[key])
                for key in ("class_names", "multi_label", "thresholds", "preprocessing")
            )
            names = [field.name for field in fields(Preprocessing) if field.name in description]
            preprocessing = Preprocessing.from_config({name: description[name] for name in names})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} lacks the metadata that `mlkernels export` writes: {error!r}"
            ) from error
        thresholds = thresholds or [0.5] * len(class_names)
        super().__init__(class_names, multi_label, preprocessing, thresholds)

    def compute_probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        # One at a time: an int8 graph derives its activation scales from the whole batch, so an
        # image's result would depend on its neighbors. On one thread a batch is no faster.
        inputs = ({INPUT_NAME: self.preprocessing.normalize(image[None])} for image in images)
        return np.concatenate([self.session.run([OUTPUT_NAME], feed)[0] for feed in inputs])


def format_metadata(classifier: "Classifier") -> dict[str, str]:
    """Return the ONNX metadata that `OnnxPredictor` reads."""
    metadata = {
        "class_names": list(classifier.class_names),
        "multi_label": classifier.task.multi_label,
        "thresholds": classifier.get_thresholds() if classifier.task.multi_label else None,
        "preprocessing": classifier.preprocessing.describe(),
    }
    return {key: json.dumps(value) for key, value in metadata.items()}
