"""C-Tran with label mask training, with an `embed_dim` that suits thousands of images."""

from dataclasses import asdict, dataclass

from torch import Tensor, nn

from mlkernels.heads.ctran.head import CTranHead
from mlkernels.recipes.data import Task
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import register_recipe
from mlkernels.recipes.partial_labels import score_unknown


@register_recipe("ctran")
@dataclass(frozen=True)
class CTran(Recipe):
    """The options are those of `CTranHead`."""

    embed_dim: int | None = 128
    num_layers: int = 3
    num_heads: int = 4
    dropout: float = 0.1

    single_label = False
    own_loss = True
    loss_spans_ranks = True

    def head(self, in_features: int, task: Task) -> nn.Module:
        return CTranHead(in_features, task.num_classes, **asdict(self))

    def metrics(self, logits: Tensor, targets: Tensor, task: Task) -> dict[str, float]:
        scores = score_unknown(logits, targets)
        return {name: scores[name] for name in ("CF1", "OF1")}
