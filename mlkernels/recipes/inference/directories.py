"""Checks of an output directory, which run before training so that no result is lost."""

import os
import tempfile
from pathlib import Path

from mlkernels.interop.storage import check_destination
from mlkernels.recipes.errors import InputError

ONNX_FILE_NAME, INT8_FILE_NAME = "model.onnx", "model.int8.onnx"


def validate_model_directory(directory: Path, overwrite: bool) -> None:
    """Raise `InputError` if saving a model to `directory` would fail or replace a file."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; expected a directory")
    try:
        check_destination(directory, overwrite, "--overwrite")
    except FileExistsError as error:
        raise InputError(str(error)) from error
    validate_output_directory(directory)


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` before training if models cannot be written in `directory`."""
    directory = directory.resolve()
    if os.fsencode(directory).decode(errors="replace") != str(directory):
        raise InputError(
            f"The output path {str(directory)!r} is not UTF-8, which safetensors requires"
        )
    parent = directory if directory.is_dir() else next(filter(Path.exists, directory.parents))
    try:
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {parent}: {error.strerror}") from error
