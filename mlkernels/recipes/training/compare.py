"""The whole comparison: train each head, and save the results in a new directory."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from mlkernels.interop.model_config import describe_model
from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import (
    Data,
    check_images,
    mark_output_directory,
    open_shared_temporary_directory,
)
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.inference.directories import validate_output_directory
from mlkernels.recipes.inference.latency import measure_latencies
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.experiment import Experiment
from mlkernels.recipes.training.pipeline import DivergenceError
from mlkernels.recipes.training.report import Report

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
        recipes: From `get_recipe`. A repeated name gets a number. One that diverges is omitted.
        settings: The training budget.
        out: The directory to create. If it exists, a number is appended to the name.
        cache: A directory in which features are kept for later runs. By default they are written
            beside `out`, and deleted at the end.

    Returns:
        The results by head name, and the directory that was created.
    """
    validate_output_directory(Path(out))
    experiment = Experiment(data, backbone, settings or Settings(), cache or out)
    experiment.trainer.validate_recipes(recipes)
    for recipe in recipes:
        try:
            describe_model(experiment.trainer.build_model(recipe))
        except TypeError as error:
            raise InputError(f"The model of {recipe.name} cannot be saved: {error}") from error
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
            try:
                result = experiment.run(recipe)
            except DivergenceError as error:
                if recipe is recipes[-1] and not report.results:
                    raise
                logger.warning("Omitted from the comparison: %s", error)
                continue
            name = next(n for n in _iter_numbered_names(recipe.name) if n not in report.results)
            metrics = dict(result.metrics)
            for other in recipes:
                metrics |= other.metrics(result.logits, data.val.targets, experiment.task)
            result.classifier.model.to(experiment.settings.device)
            latency = measure_latencies({name: result.classifier})[name].median
            result.classifier.model.cpu()
            report.results[name] = replace(result, metrics=metrics, latency_ms=1e3 * latency)
            # Saved after each head, so that an interrupted run keeps the finished ones.
            if distributed.get_rank() == 0:
                result.classifier.save(directory / name)
                report.save()
    return report


def _iter_numbered_names(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _create_numbered_directory(path: Path) -> Path:
    """Create and return the first of `path`, `path-2`, `path-3`, ... that does not exist."""
    if path.name in ("", ".."):
        path /= DEFAULT_OUTPUT_DIRECTORY.name
    path.parent.mkdir(parents=True, exist_ok=True)
    names = _iter_numbered_names(path.name)
    while True:
        directory = path.with_name(next(names))
        with suppress(FileExistsError):
            directory.mkdir()
            mark_output_directory(directory)
            return directory
