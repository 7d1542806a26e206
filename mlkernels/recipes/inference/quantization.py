"""Exporting a classifier with int8 weights, through onnxruntime's quantizer.

Matmuls are quantized dynamically, which is faster than static quantization for a ViT and needs no
images. onnxruntime's dynamic convolution is slower than float32, so a convolutional backbone is
quantized statically, with activation ranges from sample images.
"""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from mlkernels.recipes.data import Data
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.evaluate import evaluate_classifier
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.inference.export import export_onnx, stage_file
from mlkernels.recipes.inference.onnx_predictor import INPUT_NAME, OnnxPredictor
from mlkernels.recipes.inference.sensitivity import select_matmuls

DEFAULT_MAX_LOSS = 1.0

_CALIBRATION_IMAGE_COUNT = 64
_STATIC_OP_TYPES = ["Conv", "Add", "Relu", "Clip", "MaxPool", "Concat"]
# Without VNNI instructions, x86 sums pairs of products in 16 bits, which 8-bit weights overflow.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AccuracyChange:
    """A `metric`, in percent, before and after quantization."""

    metric: str
    float32: float
    int8: float

    @property
    def loss(self) -> float:
        """The points lost, which may be negative."""
        return self.float32 - self.int8

    def __str__(self) -> str:
        return (
            f"{self.metric} is {self.float32:.2f} in float32 and {self.int8:.2f} in int8, "
            f"a loss of {self.loss:.2f} points"
        )


def export_quantized(
    classifier: Classifier,
    path: Path | str,
    data: Data | None = None,
    *,
    max_loss: float = DEFAULT_MAX_LOSS,
    overwrite: bool = False,
) -> AccuracyChange | None:
    """Write `classifier` as `export_onnx` does, but with int8 weights.

    Args:
        classifier: From `load_classifier`.
        path: The file to write.
        data: Labeled images, on which the accuracy is measured as in `evaluate_classifier`.
            Without them, convolutions stay in float32.
        max_loss: The most points of mAP, or of top-1 accuracy, that may be lost on `data`.
        overwrite: Replace an existing file. Otherwise that is an error.

    Returns:
        The accuracy on `data`, or None without it.

    Raises:
        InputError: `path` exists, the export fails, or the loss exceeds `max_loss`. Nothing is
            written then.
    """
    with (
        stage_file(Path(path), overwrite) as staged_path,
        tempfile.TemporaryDirectory(dir=staged_path.parent) as directory,
    ):
        float_path = Path(directory, "float32.onnx")
        export_onnx(classifier, float_path)
        image_paths = (data.train.paths or data.val.paths) if data else []
        _quantize(float_path, staged_path, image_paths, classifier.preprocessing)
        predictor = OnnxPredictor(staged_path)
        if data is None:
            return None
        metric = "mAP" if predictor.multi_label else "top-1"
        scores = (evaluate_classifier(p, data).metrics[metric] for p in (float_path, predictor))
        change = AccuracyChange(metric, *scores)
        if not change.loss <= max_loss:
            raise InputError(
                f"{change}, which exceeds --max-loss {max_loss:g}. Nothing is written."
            )
        return change


def _quantize(
    float_path: Path, path: Path, image_paths: Sequence[Path], preprocessing: Preprocessing
) -> None:
    is_large = float_path.with_name(f"{float_path.name}.data").exists()
    options = {**_WEIGHT_OPTIONS, "use_external_data_format": is_large}
    node_names = _get_convolutional_nodes(onnx.load(float_path, load_external_data=False).graph)
    if node_names and not image_paths:
        logger.warning("The convolutions stay in float32; --data gives the images to quantize them")
    is_static = bool(node_names and image_paths)
    dynamic_path = float_path.with_name("dynamic.onnx") if is_static else path
    matmul_names = select_matmuls(float_path, preprocessing) or [""]  # Empty would select all.
    with _suppress_root_logger():
        quantization.quantize_dynamic(
            float_path, dynamic_path, ["MatMul"], nodes_to_quantize=matmul_names, **options
        )
        if is_static:
            quantization.quantize_static(
                dynamic_path,
                path,
                _CalibrationImages(image_paths, preprocessing),
                op_types_to_quantize=_STATIC_OP_TYPES,
                nodes_to_quantize=node_names,
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )


def _get_convolutional_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the nodes up to the last convolution, or none if matmuls do most of the work."""
    weight_sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    multiply_counts: Counter[str] = Counter()
    end_index = 0
    for index, node in enumerate(graph.node):
        if node.op_type in ("Conv", "MatMul") and node.output[0] in shapes:
            # Each weight is used once at each position. The batch dimension is symbolic, or 0.
            sizes = [dimension.dim_value or 1 for dimension in shapes[node.output[0]]]
            position_count = math.prod(sizes[2:] if node.op_type == "Conv" else sizes[:-1])
            multiply_counts[node.op_type] += weight_sizes.get(node.input[1], 0) * position_count
        if node.op_type == "Conv":
            end_index = index + 1
    is_convolutional = multiply_counts["Conv"] > multiply_counts["MatMul"]
    return [node.name for node in graph.node[:end_index]] if is_convolutional else []


class _CalibrationImages(quantization.CalibrationDataReader):
    """Feeds an evenly spaced sample of `paths` to the calibrator."""

    def __init__(self, paths: Sequence[Path], preprocessing: Preprocessing) -> None:
        self._paths = iter(paths[:: math.ceil(len(paths) / _CALIBRATION_IMAGE_COUNT)])
        self._preprocessing = preprocessing

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (path := next(self._paths, None)) is None:
            return None
        image = np.asarray(self._preprocessing.read(path))
        return {INPUT_NAME: self._preprocessing.normalize(image[None])}


@contextmanager
def _suppress_root_logger() -> Iterator[None]:
    """Hide the quantizer's advice, whose `logging.warning` would also configure the root logger."""
    handler, original_level = logging.NullHandler(), logging.root.level
    logging.root.addHandler(handler)
    logging.root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logging.root.setLevel(original_level)
        logging.root.removeHandler(handler)
