"""The baseline: a linear layer on the mean of the features that the other heads attend to."""

from dataclasses import dataclass

from torch import nn

from mlkernels.heads.linear import LinearHead
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import register_recipe


@register_recipe("linear")
@dataclass(frozen=True)
class Linear(Recipe):
    """`LinearHead`, which has no options."""

    lr = 1e-2

    def head(self, in_features: int, task: Task) -> nn.Module:
        return LinearHead(in_features, task.num_classes)
