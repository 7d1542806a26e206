"""`mlkernels train`: from labeled images to a saved classifier."""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mlkernels.cli._arguments import (
    add_training_arguments,
    build_recipes,
    build_settings,
    logger,
    open_inputs,
)
from mlkernels.recipes import distributed
from mlkernels.recipes.data import Data
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.tables import print_class_table
from mlkernels.recipes.heads import get_head_names
from mlkernels.recipes.inference.classifier import load_classifier
from mlkernels.recipes.inference.directories import validate_model_directory
from mlkernels.recipes.tables import build_table, print_table
from mlkernels.recipes.training.extend import extend_classifier
from mlkernels.recipes.training.pipeline import MODEL_COLUMN, TrainingResult
from mlkernels.recipes.training.train import train_classifier

_RESUME_DIRECTORY_NAME = "mlkernels-resume"
_WEAKEST_CLASS_COUNT = 5
_OPTIONS_FIXED_BY_MODEL = ("backbone", "weights", "image_size", "head", "logit_adjustment")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="MODEL", help="the directory to create")
    add("--overwrite", action="store_true", help="replace a model that is saved there")
    add(
        "--head",
        metavar="NAME",
        help=f"train only this one of {', '.join(get_head_names())} (default: a blend)",
    )
    add(
        "--from",
        dest="base_model",
        type=Path,
        metavar="MODEL",
        help="add the new classes of DATA to this model; its own classes keep their logits",
    )
    add(
        "--update",
        action="store_true",
        help="with --from: also retrain the existing classes that DATA has images of",
    )
    add(
        "--logit-adjustment",
        action=argparse.BooleanOptionalAction,
        help="tune for equally frequent classes (default: on long-tailed single-label data)",
    )
    add_training_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Train and save the model that `arguments` describe, and return the exit status."""
    settings = build_settings(arguments)
    if arguments.set and not arguments.head:
        raise InputError("--set needs --head")
    if arguments.update and not arguments.base_model:
        raise InputError("--update needs --from")
    recipe = build_recipes([arguments.head], arguments, "--head")[0] if arguments.head else None
    output_directory: Path = arguments.out
    validate_model_directory(output_directory, arguments.overwrite)
    base = None
    if arguments.base_model:
        _validate_from_arguments(arguments)
        base = load_classifier(arguments.base_model)
        # Otherwise a table with one label a row would lose its rows without a label.
        arguments.multi_label |= base.task.multi_label

    data_options = {"min_class_count": 1 if base else 2, "require_val": False}
    with (
        open_inputs(arguments, settings, **data_options) as (data, backbone),
        _open_resume_directory(output_directory) as resume_directory,
    ):
        options: dict[str, Any] = {
            "cache": arguments.cache or resume_directory / "features",
            "checkpoint_directory": resume_directory / "checkpoints",
        }
        if base:
            result = extend_classifier(base, data, settings, update=arguments.update, **options)
        else:
            options |= {"recipe": recipe, "logit_adjustment": arguments.logit_adjustment}
            result = train_classifier(data, backbone, settings, **options)
        if is_rank_zero := distributed.get_rank() == 0:
            result.classifier.save(output_directory, overwrite=arguments.overwrite)
    if is_rank_zero:  # After the cleanup, which a closed pipe must not prevent.
        _print_result(result, data, output_directory)
    return 0


def _validate_from_arguments(arguments: argparse.Namespace) -> None:
    if not arguments.data:
        raise InputError("--from needs DATA")
    for name in _OPTIONS_FIXED_BY_MODEL:
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} cannot be combined with --from")


@contextmanager
def _open_resume_directory(output_directory: Path) -> Iterator[Path]:
    """Lock the directory of features and checkpoints. It is removed once the model is saved."""
    directory = output_directory / _RESUME_DIRECTORY_NAME
    if distributed.get_rank() > 0:
        yield directory
        return
    is_new_output = not output_directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is training {output_directory}") from None
    if any(directory.glob("*/*")):
        logger.info("Resuming from %s", directory)
    is_resumable = False
    try:
        yield directory
    except BaseException:
        if is_resumable := any(directory.glob("*/*")):
            logger.info("Run the same command again to resume, or delete %s", directory)
        raise
    finally:
        lock.release()
        if not is_resumable:
            shutil.rmtree(directory, ignore_errors=True)
        if is_new_output and not any(output_directory.iterdir()):
            output_directory.rmdir()


def _print_result(result: TrainingResult, data: Data, output_directory: Path) -> None:
    summary = result.classifier.training_summary
    if result.metrics:
        columns: dict[str, dict[str, float | str]] = {k: dict(v) for k, v in result.metrics.items()}
        for name in columns.keys() - {MODEL_COLUMN}:
            columns[name]["blend weight"] = f"{summary['blend_weights'].get(name, 0):.2f}"
        caveat = " (optimistic; --val gives a test set)" if data.val_is_held_out else ""
        print(f"On {summary['metrics_source']}{caveat}:")
        print_table(build_table(columns))
        print("Weakest classes:")
        print_class_table(
            [row for row in result.class_metrics if row.support][:_WEAKEST_CLASS_COUNT]
        )
    print(f"Saved {output_directory}. Next:")
    print(f"  mlkernels predict {output_directory} PATH...")
    print(f"  mlkernels evaluate {output_directory} DATA")
