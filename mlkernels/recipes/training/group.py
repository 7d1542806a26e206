"""Fine-tuning one backbone under several heads, each with its own loss."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels import HeadOutput
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.recipe import ParamGroups, Recipe


class HeadGroup(nn.Module):
    """Applies the heads of `recipes` to the same features, and stacks logits to `[B, K, N]`."""

    def __init__(self, recipes: tuple[Recipe, ...], in_features: int, task: Task) -> None:
        super().__init__()
        self.heads = nn.ModuleList(recipe.head(in_features, task) for recipe in recipes)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor | HeadOutput:
        """Return the logits or, with `labels`, the sum of the heads' losses and the logits."""
        logits = [head(x) for head in self.heads]
        if labels is None:
            return torch.stack(logits, 1)
        losses = map(partial(Recipe().loss, nn.Identity(), targets=labels), logits)
        return HeadOutput(torch.stack(list(losses)).sum(), torch.stack(logits, 1))


@dataclass(frozen=True)
class GroupRecipe(Recipe):
    """Trains a `HeadGroup` of `recipes`, which have the standard loss, at the rates `lrs`."""

    recipes: tuple[Recipe, ...]
    lrs: tuple[float, ...]

    own_loss = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", " and ".join(recipe.name for recipe in self.recipes))

    def head(self, in_features: int, task: Task) -> nn.Module:
        return HeadGroup(self.recipes, in_features, task)

    def param_groups(self, head: Any, lr: float) -> ParamGroups:
        members = zip(self.recipes, head.heads, self.lrs, strict=True)
        return [g for recipe, module, rate in members for g in recipe.param_groups(module, rate)]


def split_logits(recipe: Recipe, logits: Tensor) -> dict[str, Tensor]:
    """Return the logits `[n, N]` of each head that `recipe` trains, by name."""
    if isinstance(recipe, GroupRecipe):
        return {member.name: logits[:, index] for index, member in enumerate(recipe.recipes)}
    return {recipe.name: logits}


def split_heads(recipe: Recipe, head: Any) -> dict[str, nn.Module]:
    """Return each head that `recipe` trains, by name."""
    if isinstance(recipe, GroupRecipe):
        return dict(zip((member.name for member in recipe.recipes), head.heads, strict=True))
    return {recipe.name: head}
