"""Reading the model directories of version 0.1.0, whose config names a recipe, not a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from mlkernels.interop.storage import WEIGHTS_NAME
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads import get_recipe


def load_format_1(directory: Path, config: Mapping[str, Any]) -> nn.Module:
    """Return the model in `directory`, with the attributes that `from_pretrained` sets."""
    arguments = {key: config["backbone"][key] for key in ("name", "image_size", "options")}
    task, recipe = Task(**config["task"]), get_recipe(config["head"], **config["head_options"])
    backbone, path = Backbone(pretrained=False, **arguments).create(), directory / WEIGHTS_NAME
    model: Any
    if recipe.name == "stock":  # Stored as a headless backbone followed by a linear layer.
        head = recipe.head(safetensors.torch.load_file(path)["head.weight"].shape[1], task)
        safetensors.torch.load_model(nn.ModuleDict({"backbone": backbone, "head": head}), path)
        model = recipe.model(backbone, task)
        recipe.load_head(model, head.state_dict())
    else:
        model = recipe.model(backbone, task)
        safetensors.torch.load_model(model, path)
    model.class_names, model.preprocessing = task.class_names, config["preprocessing"]
    model.thresholds = config.get("thresholds")
    model.metadata = {"task": config["task"], "backbone": arguments}
    return model
