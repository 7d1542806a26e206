"""ML-Decoder, with a third of the paper's `embed_dim`, which suits thousands of images."""

from dataclasses import asdict, dataclass

from torch import nn

from mlkernels import FusedMLDecoder
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import register_recipe


@register_recipe("ml-decoder")
@dataclass(frozen=True)
class MLDecoder(Recipe):
    """The options are those of `FusedMLDecoder`."""

    num_groups: int | None = None
    embed_dim: int = 256
    num_heads: int = 8
    ffn_dim: int = 680
    dropout: float = 0.1
    learn_queries: bool = False
    residual_gain: float = 1.0

    def head(self, in_features: int, task: Task) -> nn.Module:
        return FusedMLDecoder(in_features, task.num_classes, **asdict(self))
