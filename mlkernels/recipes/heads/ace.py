"""ACE, with a small MLP for each expert's block. The classes are counted from the training set."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from mlkernels.heads.ace.head import ACEHead
from mlkernels.heads.linear import LinearHead
from mlkernels.recipes.data import Task
from mlkernels.recipes.evaluation.metrics import BALANCED_ACCURACY, class_scores
from mlkernels.recipes.heads.recipe import ParamGroups, Recipe
from mlkernels.recipes.heads.registry import register_recipe
from mlkernels.recipes.shots import shot_accuracy
from mlkernels.viz.frequency import accuracy_by_frequency


@register_recipe("ace")
@dataclass(frozen=True)
class ACE(Recipe):
    """`ACEHead` with `num_experts` MLPs of hidden size `embed_dim`, trained with SGD."""

    num_experts: int = 3
    embed_dim: int = 512
    weight_decay: float = 5e-4

    lr = 0.1
    tuned_for = BALANCED_ACCURACY  # Top-1 on a long tail peaks if the later experts do not learn.
    multi_label = False
    own_loss = True
    loss_spans_ranks = True

    def head(self, in_features: int, task: Task) -> nn.Module:
        return ACEHead(
            in_features,
            task.class_counts,
            num_experts=self.num_experts,
            expert=lambda: nn.Sequential(LinearHead(in_features, self.embed_dim), nn.ReLU()),
            embed_dim=self.embed_dim,
        )

    def param_groups(self, head: Any, lr: float) -> ParamGroups:
        return list(head.param_groups(lr))

    def optimizer(self, groups: ParamGroups) -> torch.optim.Optimizer:
        """Return SGD with momentum, as in the paper."""
        return torch.optim.SGD(groups, momentum=0.9, weight_decay=self.weight_decay, fused=True)

    def metrics(self, logits: Tensor, targets: Tensor, task: Task) -> dict[str, float]:
        return shot_accuracy(logits, targets, task.class_counts)

    def plots(self, logits: Mapping[str, Tensor], targets: Tensor, task: Task) -> dict[str, Figure]:
        scores = {name: class_scores(values, targets) for name, values in logits.items()}
        return {"class_frequency": accuracy_by_frequency(scores, task.class_counts)}
