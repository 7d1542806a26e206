"""The arguments that several subcommands share, and their conversion to recipe objects."""

import argparse
import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlkernels.cli._options import (
    add_bit_depth_argument,
    add_device_argument,
    configure_logging,
    parse_float,
    parse_positive_int,
)
from mlkernels.recipes import demo, distributed
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, open_data
from mlkernels.recipes.data.arguments import add_data_arguments, get_given_data_options
from mlkernels.recipes.data.temporary import open_temporary_directory
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads import get_recipe
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.settings import MAX_DEFAULT_WORKERS, get_default_worker_count

logger = logging.getLogger("mlkernels.recipes")


def add_training_arguments(parser: argparse.ArgumentParser, *, fixed_heads: bool = False) -> None:
    """Add the data, backbone and budget arguments of `train` and `compare` to `parser`.

    With `fixed_heads`, the default heads are trained on frozen features, without a search.
    """
    parser.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="a directory, zip or label file (default: embedded images of digits)",
    )
    add_data_arguments(parser)
    add_bit_depth_argument(parser, "detected")

    add = parser.add_argument_group("model").add_argument
    add(
        "--backbone",
        metavar="NAME",
        help=f"a timm model, or the Hub id of a transformers model (default: {Backbone.name})",
    )
    add("--weights", type=Path, metavar="FILE", help="its weights (default: timm's pretrained)")
    add("--image-size", type=parse_positive_int, metavar="PIXELS", help="(default: the backbone's)")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=parse_positive_int, metavar="N", help=f"(default: {Settings.epochs})")
    add(
        "--batch-size",
        type=parse_positive_int,
        metavar="N",
        help=f"summed over all processes (default: {Settings.batch_size})",
    )
    add(
        "--lr",
        type=_parse_positive_float,
        metavar="RATE",
        help="the heads' learning rate (default: "
        + ("each head's own)" if fixed_heads else "searched on held-out training data)"),
    )
    add("--seed", type=_parse_non_negative_int, metavar="N", help=f"(default: {Settings.seed})")
    add(
        "--workers",
        type=_parse_non_negative_int,
        metavar="N",
        help=f"decoding processes (default: up to {MAX_DEFAULT_WORKERS} on a GPU, else 0)",
    )
    add(
        "--cache",
        type=Path,
        metavar="DIRECTORY",
        help="keep the frozen backbone's features here for later runs (default: delete them)",
    )
    add_device_argument(parser)
    if fixed_heads:
        parser.set_defaults(finetune=False, mirror=False, backbone_lr=None, max_folds=None)
        return
    add(
        "--set",
        type=_parse_head_option,
        action="append",
        default=[],
        metavar="HEAD.OPTION=VALUE",
        help="change a head's option, as in ml-decoder.embed_dim=768; may be repeated",
    )
    add("--finetune", action="store_true", help="train the backbone too (default: frozen)")
    add("--mirror", action="store_true", help="with --finetune: flip half of the images")
    add(
        "--backbone-lr",
        type=_parse_positive_float,
        metavar="RATE",
        help=f"with --finetune (default: {Settings.backbone_lr:g})",
    )
    add(
        "--max-folds",
        type=parse_positive_int,
        metavar="N",
        help=f"held-out fifths that a small data set is tuned on (default: {Settings.max_folds})",
    )


def build_settings(arguments: argparse.Namespace) -> Settings:
    """Return the training budget, and reject options that would have no effect."""
    if not arguments.data and (options := get_given_data_options(arguments)):
        raise InputError(f"{options[0]} needs DATA")
    for value, prerequisite, message in [
        (arguments.weights, arguments.backbone, "--weights needs --backbone, their model's name"),
        (arguments.image_size, arguments.data or arguments.backbone, "--image-size needs DATA"),
        (arguments.mirror, arguments.finetune, "--mirror needs --finetune"),
        (arguments.backbone_lr, arguments.finetune, "--backbone-lr needs --finetune"),
    ]:
        if value and not prerequisite:
            raise InputError(message)
    values = {field.name: getattr(arguments, field.name) for field in fields(Settings)}
    values["device"] = device = distributed.parse_device(arguments.device)
    if values["workers"] is None and device.type != "cpu":
        values["workers"] = get_default_worker_count()
    return Settings(**{name: value for name, value in values.items() if value is not None})


def build_recipes(names: Sequence[str], arguments: argparse.Namespace, flag: str) -> list[Recipe]:
    """Return the recipes of `names`, which the option `flag` gave, with the `--set` options."""
    options: dict[str, dict[str, object]] = {name: {} for name in names}
    for head, option, value in arguments.set:
        if head not in options:
            raise InputError(f"--set names {head}, which is not among {flag} {','.join(names)}")
        options[head][option] = value
    return [get_recipe(name, **values) for name, values in options.items()]


@contextmanager
def open_inputs(
    arguments: argparse.Namespace, settings: Settings, **data_keywords: Any
) -> Iterator[tuple[Data, Backbone]]:
    """Join torchrun's process group, and yield the data and backbone, by default the demo's."""
    with (
        distributed.join_process_group(settings.device),
        open_temporary_directory() as temp_directory,
    ):
        configure_logging(distributed.get_rank() == 0)
        if arguments.data is None:
            logger.info("No DATA given: using the embedded images of handwritten digits")
        path = arguments.data or demo.write_scenes(temp_directory / "data")
        with open_data(path, arguments, seed=settings.seed, **data_keywords) as data:
            if arguments.data or arguments.backbone:
                name = arguments.backbone or Backbone.name
                yield data, Backbone(name, arguments.image_size, weights=arguments.weights)
            else:
                yield data, demo.pretrain_backbone(temp_directory)


def _parse_non_negative_int(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 2**63 - 1, got {text}")
    return int(text)


def _parse_positive_float(text: str) -> float:
    if not 0 < parse_float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive finite number, got {text}")
    return float(text)


def _parse_head_option(text: str) -> tuple[str, str, object]:
    key, _, value = text.partition("=")
    head, _, option = key.partition(".")
    if not (head and option and value):
        raise argparse.ArgumentTypeError(f"expected HEAD.OPTION=VALUE, got {text}")
    try:
        return head, option.replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    except ValueError:
        return head, option.replace("-", "_"), value
