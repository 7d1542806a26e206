"""`mlkernels evaluate`: score a saved model on labeled images, and fit its thresholds."""

import argparse
from pathlib import Path

from mlkernels.cli._options import (
    add_model_argument,
    add_predictor_arguments,
    configure_logging,
    create_predictor,
)
from mlkernels.recipes.data.arguments import add_data_arguments
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation.evaluate import evaluate_classifier, open_evaluation_data
from mlkernels.recipes.evaluation.report import (
    REPORT_NAME,
    RESULTS_NAME,
    Evaluation,
    validate_report_directory,
)
from mlkernels.recipes.evaluation.tables import print_class_table
from mlkernels.recipes.evaluation.thresholds import DEFAULT_CONFIDENCE, check_precision
from mlkernels.recipes.inference.directories import validate_output_directory
from mlkernels.recipes.inference.saved_thresholds import save_thresholds
from mlkernels.recipes.inference.writers import escape_unprintable
from mlkernels.recipes.tables import build_table, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add_model_argument(parser)
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="a directory, zip or label file; its validation split is scored, if it has one",
    )
    add(
        "--out",
        type=Path,
        default=Path("runs/evaluate"),
        metavar="DIRECTORY",
        help=f"where to write {RESULTS_NAME} and {REPORT_NAME} (default: %(default)s)",
    )
    add_predictor_arguments(parser)

    add = parser.add_argument_group("thresholds").add_argument
    add(
        "--precision",
        type=float,
        metavar="P",
        help="fit thresholds that reach this precision, such as 0.95, on new images",
    )
    add(
        "--confidence",
        type=float,
        metavar="LEVEL",
        help=f"of the bound on --precision (default: {DEFAULT_CONFIDENCE})",
    )
    add("--save", action="store_true", help="store the fitted thresholds in MODEL")
    add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Evaluate the model that `arguments` name, and return the exit status."""
    confidence = DEFAULT_CONFIDENCE if arguments.confidence is None else arguments.confidence
    if arguments.precision is not None:
        check_precision(arguments.precision, confidence)
    elif arguments.save or arguments.confidence is not None:
        raise InputError(f"{'--save' if arguments.save else '--confidence'} needs --precision")
    if arguments.save:
        if not Path(arguments.model).is_dir():
            raise InputError(f"--save needs a local model directory, got {arguments.model}")
        validate_output_directory(Path(arguments.model))
    validate_report_directory(arguments.out)
    configure_logging()
    predictor = create_predictor(arguments)

    with open_evaluation_data(arguments.data, arguments, predictor.multi_label) as data:
        evaluation = evaluate_classifier(
            predictor,
            data,
            precision=arguments.precision,
            confidence=confidence,
            batch_size=arguments.batch_size,
            workers=arguments.workers,
        )
        evaluation.save(arguments.out)
    if arguments.save:
        save_thresholds(arguments.model, evaluation.thresholds)
    _print_evaluation(evaluation)
    print(f"Wrote {arguments.out / RESULTS_NAME} and {arguments.out / REPORT_NAME}")
    if arguments.save:
        print(f"Saved the thresholds in {arguments.model}")
    elif arguments.precision is not None:
        print("The model is unchanged; --save stores these thresholds")
    return 0


def _print_evaluation(evaluation: Evaluation) -> None:
    print_class_table(evaluation.classes)
    print_table(build_table({f"{len(evaluation.images):,} images, %": evaluation.metrics}))
    for note in evaluation.notes:
        print(escape_unprintable(note))
