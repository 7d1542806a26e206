"""TransFG, which rebuilds a ViT and so is always fine-tuned."""

from dataclasses import asdict, dataclass

from torch import nn

from mlkernels.heads.transfg.model import TransFG
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import register_recipe


@register_recipe("transfg")
@dataclass(frozen=True)
class TransFGRecipe(Recipe):
    """The options are those of `TransFG`."""

    lr = 1e-2
    multi_label = False
    own_loss = True
    needs_finetuning = True

    stride: int = 12
    selection: str = "per_head"
    num_parts: int | None = None
    margin: float = 0.4
    label_smoothing: float = 0.0

    def model(self, backbone: nn.Module, task: Task) -> nn.Module:
        return TransFG(backbone, task.num_classes, **asdict(self))
