"""`mlkernels audit`: rank the labels of a data set that are likely wrong."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from mlkernels.cli._arguments import add_training_arguments, build_settings, open_inputs
from mlkernels.cli._options import parse_positive_int
from mlkernels.recipes import distributed
from mlkernels.recipes.data.temporary import open_shared_temporary_directory
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.audit import DEFAULT_FOLD_COUNT, audit_labels
from mlkernels.recipes.evaluation.suspects import DEFAULT_LIMIT, get_page_path, validate_audit_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add(
        "--out",
        type=Path,
        default=Path("suspects.csv"),
        metavar="FILE",
        help="the CSV file; a page of thumbnails is written beside it (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace those files")
    add(
        "--folds",
        type=parse_positive_int,
        default=DEFAULT_FOLD_COUNT,
        metavar="N",
        help="the number of cross-validation folds (default: %(default)s)",
    )
    add(
        "--limit",
        type=parse_positive_int,
        default=DEFAULT_LIMIT,
        metavar="N",
        help="the most suspects to list (default: %(default)s)",
    )
    add_training_arguments(parser, fixed_heads=True)


def run(arguments: argparse.Namespace) -> int:
    """Audit the labels that `arguments` name, and return the exit status."""
    settings, path = build_settings(arguments), arguments.out
    validate_audit_path(path, arguments.overwrite)
    if any(path.resolve() == file.resolve() for file in arguments.corrections or ()):
        raise InputError(f"--out must differ from --corrections, whose edits it lacks; got {path}")
    with ExitStack() as stack:
        data, backbone = stack.enter_context(open_inputs(arguments, settings, hold_out=False))
        cache = arguments.cache or stack.enter_context(open_shared_temporary_directory(path.parent))
        audit = audit_labels(
            data, backbone, settings, cache=cache, fold_count=arguments.folds, limit=arguments.limit
        )
        if distributed.get_rank() > 0:
            return 0
        audit.save(path, overwrite=arguments.overwrite)
    print(f"Wrote {len(audit.suspects):,} suspect labels to {path} and {get_page_path(path)}")
    print(audit.instructions)
    return 0
