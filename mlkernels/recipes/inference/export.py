"""Exporting a classifier to ONNX. Needs the `onnx` extra."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir.passes.common
import torch
from torch import Tensor, nn

from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.inference.onnx_predictor import (
    INPUT_NAME,
    OUTPUT_NAME,
    OnnxPredictor,
    format_metadata,
)
from mlkernels.recipes.inference.torch_predictor import prepare_for_inference

_TRACE_BATCH_SIZE, _CHECK_BATCH_SIZES = 2, (1, 3)
_TOLERANCE = 1e-3


def export_onnx(classifier: Classifier, path: Path | str, *, overwrite: bool = False) -> float:
    """Write `classifier` as an ONNX file with a dynamic batch size, verified in onnxruntime.

    The graph maps `pixels` `[batch, 3, H, W]`, already resized and normalized, to `probabilities`
    `[batch, N]`. The metadata has `class_names`, `multi_label`, `thresholds` and `preprocessing`,
    each as JSON. The file holds no local path.

    Args:
        classifier: From `load_classifier`.
        path: The file to write. Weights above 2 GB go into a second file, `<path>.data`.
        overwrite: Replace an existing file. Otherwise that is an error.

    Returns:
        The largest difference between onnxruntime's probabilities and PyTorch's.

    Raises:
        InputError: `path` exists, or the export fails or disagrees. Nothing is written then.
    """
    with stage_file(Path(path), overwrite) as staged_path:
        model, multi_label = copy.deepcopy(classifier.model), classifier.task.multi_label
        model = model.cpu().float().eval()
        generator = torch.Generator().manual_seed(0)
        example, *batches = (
            torch.randn(batch_size, 3, *classifier.preprocessing.size, generator=generator)
            for batch_size in (_TRACE_BATCH_SIZE, *_CHECK_BATCH_SIZES)
        )
        program = _trace(_ProbabilityModel(prepare_for_inference(model), multi_label), example)
        program.model.metadata_props.update(format_metadata(classifier))
        program.save(staged_path)
        max_error = _compute_max_error(_ProbabilityModel(model, multi_label), staged_path, batches)
        if not max_error <= _TOLERANCE:
            raise InputError(
                f"onnxruntime's probabilities differ from PyTorch's by {max_error:.1e}; "
                f"expected at most {_TOLERANCE:.0e}"
            )
    return max_error


@contextmanager
def stage_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, it and its external data move to `path`."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; expected a file name such as model.onnx")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give --overwrite to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as directory:
        yield Path(directory, path.name)
        for file in sorted(Path(directory).iterdir(), reverse=True):  # The graph is renamed last.
            file.replace(path.with_name(file.name))


class _ProbabilityModel(nn.Module):
    """A model followed by its sigmoid or softmax."""

    def __init__(self, model: nn.Module, multi_label: bool) -> None:
        super().__init__()
        self.model = model
        self.activation = nn.Sigmoid() if multi_label else nn.Softmax(1)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        probabilities: Tensor = self.activation(call_model(self.model, pixels))
        return probabilities


def _trace(model: nn.Module, example: Tensor) -> torch.onnx.ONNXProgram:
    try:
        program = torch.onnx.export(
            model,
            (example,),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch.onnx cannot export this model: {error}") from error
    assert program is not None
    # Each node has a stack trace, with the paths of this machine.
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return program


@torch.no_grad()
def _compute_max_error(model: nn.Module, path: Path, batches: list[Tensor]) -> float:
    session = OnnxPredictor(path).session
    actual = [torch.from_numpy(session.run(None, {INPUT_NAME: x.numpy()})[0]) for x in batches]
    return (torch.cat(actual) - torch.cat([model(x) for x in batches])).abs().max().item()
