"""`mlkernels export`: write a saved classifier as ONNX."""

import argparse
from pathlib import Path

import onnxscript  # noqa: F401  torch.onnx imports it late; a missing extra must be reported early.

from mlkernels.recipes.inference.classifier import load_classifier
from mlkernels.recipes.inference.directories import ONNX_FILE_NAME
from mlkernels.recipes.inference.export import export_onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a directory from `train` or `compare`")
    add("--out", type=Path, metavar="FILE", help=f"(default: MODEL/{ONNX_FILE_NAME})")
    add("--overwrite", action="store_true", help="replace the file if it exists")


def run(arguments: argparse.Namespace) -> int:
    """Export the model that `arguments` name, and return the exit status."""
    path = arguments.out or arguments.model / ONNX_FILE_NAME
    max_error = export_onnx(load_classifier(arguments.model), path, overwrite=arguments.overwrite)
    print(f"Wrote {path}. In onnxruntime its probabilities differ by at most {max_error:.1e}.")
    return 0
