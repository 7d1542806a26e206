"""Exporting a classifier to ONNX. Needs the `onnx` extra."""

import copy
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.inference.classifier import Classifier

_INPUT_NAME, _OUTPUT_NAME = "pixels", "probabilities"
_TRACE_BATCH_SIZE, _CHECK_BATCH_SIZES = 2, (1, 3)
_TOLERANCE = 1e-3


def export_onnx(classifier: Classifier, path: Path | str, *, overwrite: bool = False) -> float:
    """Write `classifier` as an ONNX file with a dynamic batch size, verified in onnxruntime.

    The graph maps `pixels` `[batch, 3, H, W]`, already resized and normalized, to `probabilities`
    `[batch, N]`. The metadata has `class_names`, `multi_label`, `thresholds` and `preprocessing`,
    each as JSON.

    Args:
        classifier: From `load_classifier`.
        path: The file to write. Weights above 2 GB go into a second file, `<path>.data`.
        overwrite: Replace an existing file. Otherwise that is an error.

    Returns:
        The largest difference between onnxruntime's probabilities and PyTorch's.

    Raises:
        InputError: `path` exists, or the export fails or disagrees. Nothing is written then.
    """
    path = Path(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give --overwrite to replace it.")
    task = classifier.task
    model = _ProbabilityModel(classifier).cpu().float().eval()
    generator = torch.Generator().manual_seed(0)
    example, *batches = (
        torch.randn(batch_size, 3, *classifier.preprocessing.size, generator=generator)
        for batch_size in (_TRACE_BATCH_SIZE, *_CHECK_BATCH_SIZES)
    )
    try:
        program = torch.onnx.export(
            model,
            (example,),
            input_names=[_INPUT_NAME],
            output_names=[_OUTPUT_NAME],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"torch.onnx cannot export this model: {error}") from error
    assert program is not None
    metadata = {
        "class_names": list(task.class_names),
        "multi_label": task.multi_label,
        "thresholds": classifier.get_thresholds() if task.multi_label else None,
        "preprocessing": {**asdict(classifier.preprocessing), "resample": "bicubic"},
    }
    program.model.metadata_props.update({key: json.dumps(v) for key, v in metadata.items()})

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as temp_directory:
        temp_path = Path(temp_directory, path.name)
        program.save(temp_path)
        max_error = _compute_max_error(model, temp_path, batches)
        if not max_error <= _TOLERANCE:
            raise InputError(
                f"onnxruntime's probabilities differ from PyTorch's by {max_error:.1e}; "
                f"expected at most {_TOLERANCE:.0e}"
            )
        for file in sorted(temp_path.parent.iterdir(), reverse=True):  # The graph is renamed last.
            file.replace(path.with_name(file.name))
    return max_error


class _ProbabilityModel(nn.Module):
    """A copy of a classifier's model, followed by its sigmoid or softmax."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.model = copy.deepcopy(classifier.model)
        self.activation = nn.Sigmoid() if classifier.task.multi_label else nn.Softmax(1)

    def forward(self, pixels: Tensor) -> Tensor:
        probabilities: Tensor = self.activation(call_model(self.model, pixels))
        return probabilities


@torch.no_grad()
def _compute_max_error(model: nn.Module, path: Path, batches: list[Tensor]) -> float:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    actual = [torch.from_numpy(session.run(None, {_INPUT_NAME: x.numpy()})[0]) for x in batches]
    return (torch.cat(actual) - torch.cat([model(x) for x in batches])).abs().max().item()
