"""The command-line options that select and interpret a data set."""

import argparse
from pathlib import Path
from typing import Any

from mlkernels.recipes.data.formats import FORMATS

# Each `dest` is a keyword of `load_data`.
_OPTIONS: dict[str, dict[str, Any]] = {
    "--val": {
        "dest": "val",
        "type": Path,
        "metavar": "PATH",
        "help": "the validation set (default: that of DATA, or a fifth of its images)",
    },
    "--images": {
        "dest": "images",
        "type": Path,
        "metavar": "DIR",
        "help": "the directory of the images, if it is not near the annotations",
    },
    "--val-images": {
        "dest": "val_images",
        "type": Path,
        "metavar": "DIR",
        "help": "the directory of the validation images (default: --images)",
    },
    "--data-format": {
        "dest": "data_format",
        "choices": sorted(FORMATS),
        "help": "the format of DATA (default: detected)",
    },
    "--image-column": {
        "dest": "image_column",
        "metavar": "NAME",
        "help": "the table column that names the images",
    },
    "--label-column": {
        "dest": "label_columns",
        "action": "append",
        "metavar": "NAME",
        "help": "the table column of labels; for several, repeat it or give FIRST..LAST",
    },
    "--label-separator": {
        "dest": "label_separator",
        "metavar": "CHAR",
        "help": "what separates labels in a cell or sidecar: a character, space, tab or none",
    },
    "--unknown-label": {
        "dest": "unknown_labels",
        "action": "append",
        "metavar": "VALUE",
        "help": "a table value that marks a label as unknown, '' for blank cells; repeatable",
    },
    "--negative-label": {
        "dest": "negative_labels",
        "action": "append",
        "metavar": "VALUE",
        "help": "a table value that marks a class as absent, '' for blank cells; repeatable",
    },
    "--sidecar-suffix": {
        "dest": "sidecar_suffix",
        "metavar": "SUFFIX",
        "help": "the suffix of the sidecars (default: .txt or .caption)",
    },
    "--corrections": {
        "dest": "corrections",
        "type": Path,
        "action": "append",
        "metavar": "FILE",
        "help": "the edited CSV of `audit`, whose rows override the labels of DATA; repeatable",
    },
    "--multi-label": {
        "dest": "multi_label",
        "action": "store_true",
        "help": "treat the data as multi-label even if every image has one label",
    },
}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `open_data` reads. The caller adds DATA and `--seed`.

    Args:
        parser: The parser of a command.
    """
    group = parser.add_argument_group("data")
    for flag, settings in _OPTIONS.items():
        group.add_argument(flag, **settings)


def get_given_data_options(arguments: argparse.Namespace) -> list[str]:
    """Return the flags of `add_data_arguments` that were given on the command line."""
    return [flag for flag, settings in _OPTIONS.items() if getattr(arguments, settings["dest"])]


def get_data_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_data_arguments` as keyword arguments of `load_data`."""
    return {option["dest"]: getattr(arguments, option["dest"]) for option in _OPTIONS.values()}


def get_flag(keyword: str) -> str:
    """Return the command-line flag of a keyword of `load_data`."""
    return next(flag for flag, settings in _OPTIONS.items() if settings["dest"] == keyword)
