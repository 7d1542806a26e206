"""`mlkernels predict`: label image files with a saved or exported classifier."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from mlkernels.cli import print_error
from mlkernels.cli._options import (
    add_model_argument,
    add_predictor_arguments,
    create_predictor,
    parse_float,
)
from mlkernels.recipes.data.files import iter_files
from mlkernels.recipes.data.image_suffixes import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.inference.loader import is_onnx_file
from mlkernels.recipes.inference.predictor import ErrorHandler
from mlkernels.recipes.inference.writers import (
    STREAM_WRITERS,
    SidecarWriter,
    Writer,
    escape_unprintable,
)
from mlkernels.recipes.progress import track_progress

_SEARCHED_SUFFIXES = IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add_model_argument(parser)
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or directories to search")
    add(
        "--format",
        choices=[*STREAM_WRITERS, "txt"],
        default="table",
        help="txt writes a sidecar file beside each image; the others print (default: %(default)s)",
    )
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive("--overwrite", action="store_true", help="with txt, replace existing sidecars")
    add_exclusive(
        "--skip-existing", action="store_true", help="with txt, skip images that have a sidecar"
    )
    add(
        "--threshold",
        type=_parse_probability,
        metavar="P",
        help="one probability for all classes (default: the model's fitted thresholds)",
    )
    add("--attention", type=Path, metavar="DIRECTORY", help="plot each label's attention map here")
    add_predictor_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Label the images that `arguments` name. Return 1 if any failed, and otherwise 0."""
    if arguments.format != "txt" and (arguments.overwrite or arguments.skip_existing):
        option = "--overwrite" if arguments.overwrite else "--skip-existing"
        raise InputError(f"{option} needs --format txt")
    if arguments.attention and is_onnx_file(arguments.model):
        raise InputError("--attention needs the model's directory, not an ONNX file")
    predictor = create_predictor(arguments)
    error_count = 0

    def report_error(path: Path, error: Exception) -> None:
        nonlocal error_count
        error_count += 1
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        with tqdm.external_write_mode(sys.stderr):
            print_error(escape_unprintable(message))

    def iter_pending_files() -> Iterator[Path]:
        for file in _iter_files(arguments, report_error):
            try:
                # Decoding reports an unsupported file, even if a JPEG of that stem has a sidecar.
                is_unsupported = file.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES
                if is_unsupported or writer.needs_prediction(file):
                    yield file
            except OSError as error:
                report_error(file, error)

    predictions = predictor.tag(
        iter_pending_files(),
        threshold=arguments.threshold,
        batch_size=arguments.batch_size,
        workers=arguments.workers,
        on_error=report_error,
    )
    plotter = None
    if arguments.attention:
        from mlkernels.recipes.inference.attention_plots import AttentionPlotter

        plotter = AttentionPlotter(arguments.model, arguments.device, arguments.attention)
    writer = _create_writer(arguments, predictor.class_names)
    # On a terminal the printed lines show the progress, and a bar would garble them.
    has_bar = arguments.format == "txt" or not sys.stdout.isatty()
    for prediction in track_progress(predictions, "Predicting" if has_bar else None):
        try:
            writer.write(prediction)
        except OSError as error:
            if arguments.format != "txt":  # Standard output failed, not this image's file.
                raise
            report_error(prediction.path, error)
        sys.stdout.flush()
        if plotter and prediction.label_indices:
            plotter.write(prediction, predictor.preprocessing)
    if isinstance(writer, SidecarWriter) and writer.skipped_count:
        print(f"Images skipped for their sidecar: {writer.skipped_count:,}", file=sys.stderr)
    if error_count:
        print_error(f"{error_count:,} path{'s' * (error_count > 1)} failed")
    return int(error_count > 0)


def _create_writer(arguments: argparse.Namespace, class_names: Sequence[str]) -> Writer:
    if arguments.format in STREAM_WRITERS:
        return STREAM_WRITERS[arguments.format](sys.stdout, class_names)
    return SidecarWriter(
        class_names, overwrite=arguments.overwrite, skip_existing=arguments.skip_existing
    )


def _iter_files(arguments: argparse.Namespace, on_error: ErrorHandler) -> Iterator[Path]:
    """Yield the files among `arguments.paths`, and every image-like file in its directories."""
    plot_directory = arguments.attention and arguments.attention.resolve()
    for path in arguments.paths:
        if not path.is_dir():
            yield path
            continue
        is_empty = True
        for file in map(Path, iter_files(path, on_error=on_error)):
            if file.suffix.lower() in _SEARCHED_SUFFIXES:
                is_empty = False
                if not plot_directory or file.parent.resolve() != plot_directory:
                    yield file
        if is_empty:
            on_error(path, InputError("the directory contains no image"))


def _parse_probability(text: str) -> float:
    if not 0 <= parse_float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text}")
    return float(text)
