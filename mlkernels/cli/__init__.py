"""The subcommands. Each module has `add_arguments(parser)` and `run(arguments) -> int`."""

import sys
from typing import NamedTuple


class Command(NamedTuple):
    """A subcommand's one-line help, and the extras that its module needs."""

    help: str
    extras: str | None = None


COMMANDS = {
    "check": Command("show each op's backend, and check the kernels on this device"),
    "tune": Command("measure which backend and tile sizes are fastest on this GPU"),
    "create": Command("create a classifier or tagger from class names alone", "recipes"),
    "train": Command("train a classifier or tagger on your images", "recipes"),
    "evaluate": Command("score a trained model by class, and fit its thresholds", "recipes"),
    "audit": Command("list the labels of a data set that are likely wrong", "recipes"),
    "predict": Command("label images with a trained model", "recipes"),
    "export": Command("write a trained model as ONNX", "recipes,onnx"),
    "compare": Command("train several heads, and show their accuracy and cost", "recipes"),
}


def print_error(message: str) -> None:
    """Print `message` to standard error, in the form of argparse's errors."""
    print(f"mlkernels: error: {message}", file=sys.stderr)
