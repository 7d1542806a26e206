"""Saving and loading a `Classifier`.

Format 2 is that of `mlkernels.save_pretrained`, with the task and the recipe in its metadata. In
format 1 the recipe rebuilds the model, so it is also written for a custom `Recipe.model`.
"""

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from mlkernels.interop.pretrained import from_pretrained, load_config, save_pretrained
from mlkernels.interop.storage import CONFIG_NAME, WEIGHTS_NAME, check_destination, write_model
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Task
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads import get_recipe
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.recipe import Recipe

ONNX_FILE_NAME = "model.onnx"

logger = logging.getLogger(__name__)


def load_classifier(folder: Path | str, device: torch.device | str = "cpu") -> Classifier:
    """Load a model from `mlkernels train`, `mlkernels compare` or `Classifier.save`.

    Args:
        folder: The model's directory. Nothing outside it is read, and nothing is downloaded.
        device: The device to move the model to.

    Returns:
        The classifier, in eval mode.

    Raises:
        InputError: A file is missing or invalid.
    """
    directory = Path(folder)
    if not (directory / CONFIG_NAME).is_file():
        raise InputError(
            f"{directory / CONFIG_NAME} does not exist. Give the --out of `mlkernels train`, or "
            "one head's directory of a comparison, such as RUN/ml-decoder."
        )
    try:
        config = json.loads((directory / CONFIG_NAME).read_bytes())
        is_format_1 = isinstance(config, dict) and config.get("format") == 1
        classifier = _load_format_1(directory, config) if is_format_1 else _load_format_2(directory)
    except KeyError as error:
        raise InputError(f"{directory / CONFIG_NAME} lacks the key {error}") from error
    except (OSError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot load {directory}: {error}") from error
    classifier.model.to(device).eval()
    return classifier


def save_classifier(classifier: Classifier, directory: Path, overwrite: bool) -> None:
    """Atomically write `classifier` to `directory`, replacing a saved model if `overwrite`."""
    validate_model_directory(directory, overwrite)
    if (directory / ONNX_FILE_NAME).exists():
        logger.warning("%s is the previous model's export", directory / ONNX_FILE_NAME)
    recipe, backbone = classifier.recipe, classifier.backbone
    metadata: dict[str, Any] = {
        "task": asdict(classifier.task),
        "training": dict(classifier.training_summary),
    }
    if recipe:
        metadata |= {"head": recipe.name, "head_options": asdict(recipe)}
    if backbone:
        metadata["backbone"] = {
            "name": backbone.name,
            "image_size": backbone.image_size,
            "options": dict(backbone.options),
        }
    preprocessing, thresholds = asdict(classifier.preprocessing), classifier.thresholds
    if recipe and type(recipe).model is not Recipe.model and not recipe.builds_standard_model:
        config = {"format": 1, "preprocessing": preprocessing, "thresholds": thresholds, **metadata}
        write_model(directory, config, classifier.model.state_dict())
        return
    save_pretrained(
        classifier.model,
        directory,
        class_names=classifier.class_names,
        preprocessing=preprocessing,
        thresholds=thresholds,
        metadata=metadata,
        overwrite=overwrite,
    )


def validate_model_directory(directory: Path, overwrite: bool) -> None:
    """Raise `InputError` if saving a model to `directory` would fail or replace a file."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; expected a directory")
    try:
        check_destination(directory, overwrite, "--overwrite")
    except FileExistsError as error:
        raise InputError(str(error)) from error
    validate_output_directory(directory)


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` before training if models cannot be written in `directory`."""
    directory = directory.resolve()
    if os.fsencode(directory).decode(errors="replace") != str(directory):
        raise InputError(
            f"The output path {str(directory)!r} is not UTF-8, which safetensors requires"
        )
    parent = directory if directory.is_dir() else next(filter(Path.exists, directory.parents))
    try:
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {parent}: {error.strerror}") from error


def _load_format_2(directory: Path) -> Classifier:
    config = load_config(directory)
    if (config.head or {}).get("type") == "YOLOS":
        raise ValueError("it is a YOLOS detector; load it with mlkernels.from_pretrained")
    metadata = config.metadata or {}
    if "task" not in metadata and config.class_names and config.thresholds:
        # From `save_pretrained` itself. Only a multi-label model has thresholds.
        task = Task(config.class_names, [0] * len(config.class_names), multi_label=True)
        metadata = {"task": asdict(task)}
    if "task" not in metadata or config.preprocessing is None:
        raise ValueError(
            "it lacks class names, preprocessing or the label type. Save it with "
            "Classifier(model, task, preprocessing).save(directory)"
        )
    task, backbone, recipe = _parse_metadata(metadata)
    if names := config.class_names:  # `save_pretrained` and `add_classes` update only these.
        counts = [*task.class_counts, *[0] * len(names)][: len(names)]
        task = replace(task, class_names=names, class_counts=counts)
    factories: dict[str, Any] = {}
    if recipe and (config.head or {}).get("custom"):
        factories["head"] = partial(recipe.head, task=task)
    if backbone and config.backbone.get("custom"):
        factories["backbone"] = backbone.create
    model = from_pretrained(directory, **factories)
    preprocessing = Preprocessing(**config.preprocessing)
    summary = metadata.get("training", {})
    return Classifier(model, task, preprocessing, backbone, recipe, config.thresholds, summary)


def _load_format_1(directory: Path, config: Mapping[str, Any]) -> Classifier:
    task, backbone, recipe = _parse_metadata(config)
    if backbone is None or recipe is None:
        raise KeyError("head" if backbone else "backbone")
    model, path = backbone.create(), directory / WEIGHTS_NAME
    if recipe.name == "stock":  # Stored as a headless backbone followed by a linear layer.
        head = recipe.head(safetensors.torch.load_file(path)["head.weight"].shape[1], task)
        safetensors.torch.load_model(nn.ModuleDict({"backbone": model, "head": head}), path)
        model = recipe.model(model, task)
        recipe.load_head(model, head.state_dict())
    else:
        model = recipe.model(model, task)
        safetensors.torch.load_model(model, path)
    preprocessing = Preprocessing(**config["preprocessing"])
    return Classifier(model, task, preprocessing, backbone, recipe, config.get("thresholds"))


def _parse_metadata(metadata: Mapping[str, Any]) -> tuple[Task, Backbone | None, Recipe | None]:
    backbone = recipe = None
    if "backbone" in metadata:
        arguments = {key: metadata["backbone"][key] for key in ("name", "image_size", "options")}
        backbone = Backbone(pretrained=False, **arguments)
    if "head" in metadata:
        recipe = get_recipe(metadata["head"], **metadata["head_options"])
    return Task(**metadata["task"]), backbone, recipe
