"""A second baseline: the timm model's own pooling, such as a class token, and classifier."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.linear import Linear
from mlkernels.recipes.heads.registry import register_recipe


@register_recipe("stock")
@dataclass(frozen=True)
class PooledLinear(Linear):
    """A linear layer on the backbone's pooled features."""

    pooled = True

    def model(self, backbone: Any, task: Task) -> nn.Module:
        if not hasattr(backbone, "reset_classifier"):
            raise TypeError("it needs a timm backbone")
        backbone.reset_classifier(task.num_classes)
        return cast(nn.Module, backbone)

    def head_of(self, model: Any) -> nn.Module:
        classifier = model.get_classifier()  # A tuple of two in distilled models, which average.
        return nn.ModuleList(classifier if isinstance(classifier, tuple) else [classifier])

    @torch.no_grad()
    def load_head(self, model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
        for layer in self.head_of(model).modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):  # A 1x1 convolution in some models.
                weight = state_dict["weight"].view_as(layer.weight)
                layer.load_state_dict({**state_dict, "weight": weight})
