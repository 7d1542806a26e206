"""The command-line options that select and interpret a data set."""

import argparse
from pathlib import Path
from typing import Any

from mlkernels.recipes.data.formats import FORMATS

# Each flag's keyword of `load_data`, its metavar and its help.
_OPTIONS = {
    "--val": ("val", "PATH", "the validation set (default: that of DATA, or a fifth of DATA)"),
    "--images": ("images", "DIR", "the images' directory, if it is not near the annotations"),
    "--val-images": ("val_images", "DIR", "the validation images' directory (default: --images)"),
    "--data-format": ("data_format", "NAME", f"{', '.join(sorted(FORMATS))} (default: detected)"),
    "--image-column": ("image_column", "NAME", "the table column that names the images"),
    "--label-column": ("label_columns", "NAME", "a table column of labels, or FIRST..LAST"),
    "--label-separator": ("label_separator", "CHAR", "what separates labels, or space, tab, none"),
    "--unknown-label": ("unknown_labels", "VALUE", "a cell that means unknown, '' for blank"),
    "--negative-label": ("negative_labels", "VALUE", "a cell that means absent, '' for blank"),
    "--sidecar-suffix": ("sidecar_suffix", "SUFFIX", "which sidecars (default: .txt, .caption)"),
    "--corrections": ("corrections", "FILE", "the edited CSV of `audit`, which overrides labels"),
    "--multi-label": ("multi_label", None, "multi-label data, even if every image has one label"),
}
_REPEATABLE_FLAGS = ("--label-column", "--unknown-label", "--negative-label", "--corrections")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `open_data` reads. The caller adds DATA and `--seed`.

    Args:
        parser: The parser of a command.
    """
    group = parser.add_argument_group("data")
    for flag, (keyword, metavar, text) in _OPTIONS.items():
        settings: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        if metavar in ("PATH", "DIR", "FILE"):
            settings["type"] = Path
        if flag in _REPEATABLE_FLAGS:
            settings["action"], text = "append", f"{text}; repeatable"
        group.add_argument(flag, dest=keyword, help=text, **settings)


def get_given_data_options(arguments: argparse.Namespace) -> list[str]:
    """Return the flags of `add_data_arguments` that were given on the command line."""
    return [flag for flag, (keyword, *_) in _OPTIONS.items() if getattr(arguments, keyword)]


def get_data_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_data_arguments` as keyword arguments of `load_data`."""
    return {keyword: getattr(arguments, keyword) for keyword, *_ in _OPTIONS.values()}


def get_flag(keyword: str) -> str:
    """Return the command-line flag of a keyword of `load_data`."""
    return next(flag for flag, (name, *_) in _OPTIONS.items() if name == keyword)
