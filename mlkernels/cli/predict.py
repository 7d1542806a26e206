"""`mlkernels predict`: label image files with a saved classifier."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from mlkernels import viz
from mlkernels.cli import print_error
from mlkernels.cli._arguments import (
    add_device_argument,
    parse_device,
    parse_float,
    parse_positive_int,
)
from mlkernels.recipes.data import iter_image_files, mark_output_directory
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import read_image
from mlkernels.recipes.inference.classifier import Classifier, Prediction, load_classifier
from mlkernels.recipes.inference.writers import WRITERS, escape_unprintable
from mlkernels.recipes.progress import track_progress
from mlkernels.recipes.training import Settings

_MAX_ATTENTION_MAPS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a directory from `train` or `compare`")
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or directories to search")
    add(
        "--format",
        choices=WRITERS,
        default="table",
        help="txt writes a sidecar file beside each image; the others print (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="with --format txt, replace existing sidecars")
    add(
        "--threshold",
        type=_parse_probability,
        metavar="P",
        help="one probability for all classes (default: the model's fitted thresholds)",
    )
    add("--attention", type=Path, metavar="DIRECTORY", help="plot each label's attention map here")
    add(
        "--batch-size",
        type=parse_positive_int,
        default=Settings.batch_size,
        metavar="N",
        help="(default: %(default)s)",
    )
    add(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="threads that decode images (default: by the number of CPUs)",
    )
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    """Label the images that `arguments` name. Return 1 if any failed, and otherwise 0."""
    if arguments.overwrite and arguments.format != "txt":
        raise InputError("--overwrite needs --format txt")
    classifier = load_classifier(arguments.model, parse_device(arguments.device))
    error_count = 0

    def report_error(path: Path, error: Exception) -> None:
        nonlocal error_count
        error_count += 1
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        with tqdm.external_write_mode(sys.stderr):
            print_error(escape_unprintable(message))

    predictions = classifier.tag(
        _iter_files(arguments.paths, arguments.attention, report_error),
        threshold=arguments.threshold,
        batch_size=arguments.batch_size,
        workers=arguments.workers,
        on_error=report_error,
    )
    if arguments.attention:
        _prepare_attention(classifier, arguments.attention)
    writer = WRITERS[arguments.format](sys.stdout, classifier.class_names, arguments.overwrite)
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
        if arguments.attention and prediction.labels:
            _plot_attention(classifier, prediction, arguments.attention)
    if error_count:
        print_error(f"{error_count:,} path{'s' * (error_count > 1)} failed")
    return int(error_count > 0)


def _iter_files(
    paths: Sequence[Path],
    attention_directory: Path | None,
    on_error: Callable[[Path, Exception], None],
) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        file = None
        for file in iter_image_files(path):
            if not attention_directory or file.parent.resolve() != attention_directory.resolve():
                yield file
        if file is None:
            on_error(path, InputError("the directory contains no image"))


def _prepare_attention(classifier: Classifier, directory: Path) -> None:
    if not hasattr(classifier.model.get_classifier(), "class_attention"):
        raise InputError("--attention needs a model with a linear, ml-decoder or ctran head")
    with suppress(FileExistsError):  # An existing directory may hold the user's own images.
        directory.mkdir(parents=True)
        mark_output_directory(directory)


def _plot_attention(classifier: Classifier, prediction: Prediction, directory: Path) -> None:
    """Write `<stem>.attention.png`, numbered if it exists, so that no file is replaced."""
    image = read_image(prediction.path)
    figure = viz.class_attention(
        classifier.model,
        classifier.pixels(image),
        prediction.labels[:_MAX_ATTENTION_MAPS],
        class_names=classifier.class_names,
        image=image,
    )
    for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
        path = directory / f"{prediction.path.stem}{suffix}.attention.png"
        with suppress(FileExistsError), path.open("xb") as file:
            figure.savefig(file, format="png")
            return


def _parse_probability(text: str) -> float:
    if not 0 <= parse_float(text) <= 1:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text}")
    return float(text)
