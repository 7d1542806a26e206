"""`mlkernels compare`: train several heads, and print their accuracy and cost."""

import argparse
from pathlib import Path

from mlkernels.cli._arguments import (
    add_training_arguments,
    build_recipes,
    build_settings,
    open_inputs,
)
from mlkernels.recipes import distributed
from mlkernels.recipes.heads import get_head_names
from mlkernels.recipes.tables import print_table
from mlkernels.recipes.training.compare import DEFAULT_OUTPUT_DIRECTORY, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--heads",
        type=_parse_head_names,
        default="linear,ml-decoder",
        metavar="A,B",
        help=f"among {', '.join(get_head_names())} (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="DIRECTORY",
        help="gets a number if it exists (default: %(default)s)",
    )
    add_training_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the comparison that `arguments` describe, and return the exit status."""
    settings = build_settings(arguments)
    recipes = build_recipes(arguments.heads, arguments, "--heads")
    with open_inputs(arguments, settings) as (data, backbone):
        report = compare(
            data, backbone, recipes, settings, out=arguments.out, cache=arguments.cache
        )
        if distributed.get_rank() == 0:
            print_table(report.build_table())
            print(f"The models, results.json and results.png are in {report.directory}")
    return 0


def _parse_head_names(text: str) -> list[str]:
    if names := text.replace(",", " ").split():
        return names
    raise argparse.ArgumentTypeError("expected at least one head")
