"""`mlkernels export`: write a saved classifier as ONNX."""

import argparse
import math
from contextlib import nullcontext
from pathlib import Path

import onnxscript  # noqa: F401  torch.onnx imports it late; a missing extra must be reported early.

from mlkernels.cli._options import configure_logging, parse_float
from mlkernels.recipes.data.arguments import add_data_arguments, get_given_data_options
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.evaluate import open_evaluation_data
from mlkernels.recipes.inference.classifier import load_classifier
from mlkernels.recipes.inference.directories import INT8_FILE_NAME, ONNX_FILE_NAME
from mlkernels.recipes.inference.export import export_onnx
from mlkernels.recipes.inference.loader import is_onnx_file
from mlkernels.recipes.inference.quantization import DEFAULT_MAX_LOSS, export_quantized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a directory from `train` or `compare`, or a Hub id")
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help=f"(default: MODEL/{ONNX_FILE_NAME}, or MODEL/{INT8_FILE_NAME} with --quantize)",
    )
    add("--overwrite", action="store_true", help="replace the file if it exists")
    add = parser.add_argument_group("quantization").add_argument
    add("--quantize", action="store_true", help="write int8 weights: smaller, and faster on a CPU")
    add(
        "--data",
        type=Path,
        help="labeled images, to measure the accuracy lost and to calibrate convolutions",
    )
    add(
        "--max-loss",
        type=_parse_points,
        metavar="POINTS",
        help=f"write nothing if --data loses more mAP or top-1 (default: {DEFAULT_MAX_LOSS:g})",
    )
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Export the model that `arguments` name, and return the exit status."""
    _check_arguments(arguments)
    configure_logging()
    classifier, overwrite = load_classifier(arguments.model), arguments.overwrite
    if not arguments.out and not Path(arguments.model).is_dir():
        raise InputError("A Hub id as MODEL needs --out")
    file_name = INT8_FILE_NAME if arguments.quantize else ONNX_FILE_NAME
    path = arguments.out or Path(arguments.model, file_name)
    if not arguments.quantize:
        max_error = export_onnx(classifier, path, overwrite=overwrite)
        print(f"Wrote {path}. In onnxruntime its probabilities differ by at most {max_error:.1e}.")
        return 0
    max_loss = DEFAULT_MAX_LOSS if arguments.max_loss is None else arguments.max_loss
    with (
        open_evaluation_data(arguments.data, arguments, classifier.task.multi_label)
        if arguments.data
        else nullcontext()
    ) as data:
        change = export_quantized(classifier, path, data, max_loss=max_loss, overwrite=overwrite)
    print(f"Wrote {path}. Its {change or 'accuracy was not measured; --data does that'}.")
    return 0


def _check_arguments(arguments: argparse.Namespace) -> None:
    if is_onnx_file(arguments.model):
        raise InputError(f"MODEL must be the model's directory, got {arguments.model}")
    if arguments.data and not arguments.quantize:
        raise InputError("--data needs --quantize")
    options = ["--max-loss"] * (arguments.max_loss is not None) + get_given_data_options(arguments)
    if options and not arguments.data:
        raise InputError(f"{options[0]} needs --data")


def _parse_points(text: str) -> float:
    if not math.isfinite(parse_float(text)):
        raise argparse.ArgumentTypeError(f"must be a finite number, got {text}")
    return float(text)
