"""The whole comparison: train each head, and save the results in a new directory."""

import itertools
import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.comparison.experiment import Experiment
from mlkernels.recipes.comparison.report import Report
from mlkernels.recipes.data import (
    Data,
    check_images,
    mark_output_directory,
    open_shared_temporary_directory,
)
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.inference.directories import validate_output_directory
from mlkernels.recipes.training import Settings

DEFAULT_OUTPUT_DIRECTORY = Path("runs/compare")

logger = logging.getLogger(__name__)


def compare(
    data: Data,
    backbone: Backbone,
    recipes: Sequence[Recipe],
    settings: Settings | None = None,
    *,
    out: Path | str = DEFAULT_OUTPUT_DIRECTORY,
    cache: Path | str | None = None,
) -> Report:
    """Train each recipe on `data`, and save its model, `results.json` and `results.png`.

    Args:
        data: From `load_data`.
        backbone: The timm model that every head is attached to.
        recipes: From `get_recipe`.
        settings: The training budget.
        out: The directory to create. If it exists, a number is appended to the name.
        cache: A directory in which features are kept for later runs. By default they are written
            beside `out`, and deleted at the end.

    Returns:
        The results by head name, and the directory that was created.
    """
    validate_output_directory(Path(out))
    experiment = Experiment(data, backbone, settings or Settings(), cache or out)
    for recipe in recipes:
        experiment.trainer.validate_recipe(recipe)
    if experiment.settings.lr is None:
        _ = experiment.trainer.split_indices  # Raises if there are too few images.
    check_images(data)

    # Not the system's temporary directory, which is often in memory and not shared by machines.
    with (
        nullcontext(cache)
        if cache
        else open_shared_temporary_directory(Path(out).parent) as features
    ):
        experiment.trainer.cache_directory = features
        directory = distributed.run_on_rank_zero(lambda: _create_numbered_directory(Path(out)))
        report = Report(directory, experiment)
        logger.info(report.title)
        for recipe in recipes:
            result = experiment.run(recipe)
            metrics = dict(result.metrics)
            for other in recipes:
                metrics |= other.metrics(result.logits, data.val.targets, experiment.task)
            report.results[recipe.name] = replace(result, metrics=metrics)
            # Saved after each head, so that an interrupted run keeps the finished ones.
            if distributed.get_rank() == 0:
                result.classifier.save(directory / recipe.name)
                report.save()
    return report


def _create_numbered_directory(path: Path) -> Path:
    """Create and return the first of `path`, `path-2`, `path-3`, ... that does not exist."""
    if path.name in ("", ".."):
        path /= DEFAULT_OUTPUT_DIRECTORY.name
    path.parent.mkdir(parents=True, exist_ok=True)
    directory, numbers = path, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
            mark_output_directory(directory)
            return directory
        directory = path.with_name(f"{path.name}-{next(numbers)}")
