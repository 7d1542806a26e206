"""Loading a command's MODEL: a directory, a Hub id or an ONNX file."""

from dataclasses import replace
from pathlib import Path

from mlkernels.recipes.errors import InputError
from mlkernels.recipes.inference.predictor import Predictor


def is_onnx_file(model: Path | str) -> bool:
    """Return whether `model` names an ONNX file, which need not exist."""
    return Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir()


def load_predictor(model: Path | str, device: str | None = None) -> Predictor:
    """Load a model for inference only. An ONNX file needs neither torch nor timm.

    Args:
        model: A saved model's directory, a Hugging Face Hub id as a string, or an `.onnx` file from
            `mlkernels export`.
        device: The name of a device. By default a GPU if there is one; ONNX files run on the CPU.

    Returns:
        An object with `class_names`, `tag(paths)` and `iter_probabilities(paths)`.

    Raises:
        InputError: The model is missing or invalid, or the device is not available.
    """
    return _load_onnx(model, device) if is_onnx_file(model) else _load_torch(model, device)


def _load_onnx(path: Path | str, device: str | None) -> Predictor:
    if device not in (None, "cpu"):
        raise InputError(f"An ONNX file runs on the CPU, got --device {device}")
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist. `mlkernels export MODEL` writes such a file.")
    try:
        from mlkernels.recipes.inference.onnx_predictor import OnnxPredictor
    except ModuleNotFoundError as error:
        raise InputError(f"{path} needs {error.name}: install mlkernels-heads[onnx]") from error
    return OnnxPredictor(path)


def _load_torch(source: Path | str, device: str | None) -> Predictor:
    from mlkernels.recipes.distributed import parse_device
    from mlkernels.recipes.inference.classifier import load_classifier
    from mlkernels.recipes.inference.torch_predictor import TorchPredictor, prepare_for_inference

    classifier = load_classifier(source, parse_device(device))
    return TorchPredictor.from_classifier(
        replace(classifier, model=prepare_for_inference(classifier.model))
    )
