"""`mlkernels create`: from class names to a saved classifier, without labeled images."""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mlkernels.cli._options import add_device_argument, parse_positive_int
from mlkernels.interop.from_class_names import DEFAULT_BACKBONE, from_class_names
from mlkernels.recipes.backbone import convert_loading_errors
from mlkernels.recipes.distributed import parse_device
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.inference.directories import validate_model_directory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--classes",
        metavar="NAMES",
        help='separated by commas, each NAME or NAME=DESCRIPTION: "cat, tvmonitor=television"',
    )
    add(
        "--classes-file",
        type=Path,
        metavar="FILE",
        help="a UTF-8 text file with one NAME or NAME=DESCRIPTION on each line",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="MODEL", help="the directory to create")
    add("--overwrite", action="store_true", help="replace a model that is saved there")
    add("--single-label", action="store_true", help="each image has exactly one of the classes")
    add(
        "--backbone",
        default=DEFAULT_BACKBONE,
        metavar="NAME",
        help="the Hub id or directory of a SigLIP or SigLIP 2 model (default: %(default)s)",
    )
    add("--image-size", type=parse_positive_int, metavar="PIXELS", help="(default: the backbone's)")
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    """Create and save the model that `arguments` describe, and return the exit status."""
    path, directory = arguments.classes_file, arguments.out
    descriptions = _parse_classes(_read_lines(path) if path else arguments.classes.split(","))
    validate_model_directory(directory, arguments.overwrite)
    device = parse_device(arguments.device)
    print(f"Classes ({len(descriptions):,}): {format_list(list(descriptions))}", flush=True)
    with convert_loading_errors(f"Cannot create a model from {arguments.backbone}"):
        model = from_class_names(
            descriptions,
            arguments.backbone,
            multi_label=not arguments.single_label,
            image_size=arguments.image_size,
            device=device,
        )
    classifier = Classifier.from_model(model)
    # A new model: `from_model` would give it the full decoding that stored models keep.
    preprocessing = Preprocessing(**model.preprocessing)
    replace(classifier, preprocessing=preprocessing).save(directory, overwrite=arguments.overwrite)
    print(f"The scores are uncalibrated until `mlkernels train DATA --from {directory}`.")
    print(f"Saved {directory}. Next: mlkernels predict {directory} PATH...")
    return 0


def _read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as UTF-8 text: {error}") from error
    lines = text.strip().splitlines()
    is_list_on_one_line = len(lines) == 1 and "," in lines[0].partition("=")[0]
    if is_list_on_one_line or path.suffix.lower() in (".json", ".yaml", ".yml") or "\0" in text:
        raise InputError(f"{path} must be plain text with one class on each line")
    return lines


def _parse_classes(entries: Iterable[str]) -> dict[str, str]:
    """Return the description of each class by name. It defaults to the name."""
    descriptions: dict[str, str] = {}
    for entry in filter(str.strip, entries):
        name, separator, description = map(str.strip, entry.partition("="))
        if separator and not (name and description):
            raise InputError(f"Expected NAME or NAME=DESCRIPTION, got {entry.strip()!r}")
        if name in descriptions:
            raise InputError(f"The class {name!r} is given more than once")
        descriptions[name] = description or name
    if not descriptions:
        raise InputError("Expected at least one class name, got none")
    return descriptions
