"""Arguments and argparse types that import neither torch nor the readers."""

import argparse
import logging
import math
from dataclasses import replace

from mlkernels.recipes.images.bit_depth import BIT_DEPTHS
from mlkernels.recipes.inference.loader import load_predictor
from mlkernels.recipes.inference.predictor import DEFAULT_BATCH_SIZE, Predictor


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    """Add the MODEL that `load_predictor` reads to `parser`."""
    parser.add_argument(
        "model", metavar="MODEL", help="a directory from `train`, an .onnx file or a Hub id"
    )


def add_predictor_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how MODEL is run to `parser`."""
    add = parser.add_argument
    add_bit_depth_argument(parser, "the model's")
    add(
        "--batch-size",
        type=parse_positive_int,
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="the most images in a forward pass (default: %(default)s)",
    )
    add(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="threads that decode images, and on the CPU run the model (default: one for each CPU)",
    )
    add_device_argument(parser)


def create_predictor(arguments: argparse.Namespace) -> Predictor:
    """Load MODEL with the options of `add_predictor_arguments`."""
    predictor = load_predictor(arguments.model, arguments.device)
    if arguments.bit_depth:
        predictor.preprocessing = replace(predictor.preprocessing, bit_depth=arguments.bit_depth)
    return predictor


def add_bit_depth_argument(parser: argparse.ArgumentParser, default: str) -> None:
    """Add `--bit-depth` to `parser`. `default` describes its default."""
    parser.add_argument(
        "--bit-depth",
        type=int,
        choices=BIT_DEPTHS,
        metavar="BITS",
        help=f"the significant bits in 16-bit images, from 8 to 16 (default: {default})",
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--device`, which `parse_device` converts, to `parser`."""
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def configure_logging(verbose: bool = True) -> None:
    """Print the recipes' log to standard error: all of it, or only errors."""
    logger = logging.getLogger("mlkernels.recipes")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO if verbose else logging.ERROR)


def parse_positive_int(text: str) -> int:
    """The argparse `type` of an integer from 1."""
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def parse_float(text: str) -> float:
    """Convert `text`, with NaN for text that is no number, so that a range check rejects it."""
    try:
        return float(text)
    except ValueError:
        return math.nan
