"""How one head type is built, trained and evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from mlkernels import AsymmetricLoss, replace_head
from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.data import UNKNOWN, Task
from mlkernels.utils.distributed import all_reduce_mean

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ParamGroups = list[dict[str, Any]]


@dataclass(frozen=True)
class Recipe:
    """How to build and train one type of head. `register_recipe` makes it a choice of `--heads`.

    A subclass defines `head`, or `model` if it rebuilds the whole network. Its dataclass fields are
    its options, of type bool, int, float, str or None, which `--set` changes.

    Attributes:
        name: The name in tables and on the command line. By default, the class name.
        lr: The first learning rate that the search tries. With None, `fit_head` trains the head.
        min_tuning_images: With fewer training images, none is held out and the head is not tuned.
        tuned_for: The key of `score` that the search maximizes. By default, the first.
        single_label: Whether it supports one label for each image.
        multi_label: Whether it supports several.
        own_loss: Whether `model(x, labels=y).loss` is the loss.
        loss_spans_ranks: Whether that loss is normalized by counts over all ranks.
        needs_finetuning: Whether it cannot be trained on a frozen backbone's features.
        pooled: Whether the head takes the backbone's pooled features instead of its spatial ones.
    """

    name: ClassVar[str] = "Recipe"
    lr: ClassVar[float | None] = 1e-3
    min_tuning_images: ClassVar[int] = 0
    tuned_for: ClassVar[str | None] = None
    single_label: ClassVar[bool] = True
    multi_label: ClassVar[bool] = True
    own_loss: ClassVar[bool] = False
    loss_spans_ranks: ClassVar[bool] = False
    needs_finetuning: ClassVar[bool] = False
    pooled: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def head(self, in_features: int, task: Task) -> nn.Module:
        """Return a new head from features with `in_features` channels to logits `[B, N]`."""
        raise NotImplementedError

    def model(self, backbone: nn.Module, task: Task) -> nn.Module:
        """Return a model from images to logits. It may change `backbone`, which has no head."""
        return replace_head(backbone, head=lambda in_features: self.head(in_features, task))

    def head_of(self, model: Any) -> nn.Module:
        """Return the submodule of `model` that gets the head's learning rate."""
        return cast(nn.Module, model.get_classifier())

    def load_head(self, model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
        """Copy the `state_dict` of a module from `head` into a module from `model`."""
        self.head_of(model).load_state_dict(state_dict)

    def fit_head(self, head: nn.Module, examples: Dataset[Any], settings: Any) -> None:
        """Train `head` in place on (features, target) pairs, if `lr` is None. All ranks call it."""
        raise NotImplementedError

    def param_groups(self, head: nn.Module, lr: float) -> ParamGroups:
        """Return the optimizer's parameter groups for `head` at the learning rate `lr`."""
        return [{"params": list(head.parameters()), "lr": lr}]

    def optimizer(self, groups: ParamGroups) -> torch.optim.Optimizer:
        """Return a new optimizer for the parameter `groups`."""
        return torch.optim.AdamW(groups, fused=True)

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the batch's loss: the head's own, or else the standard one for `targets`.

        That is cross-entropy for class indices `[B]`, and the asymmetric loss for `[B, N]`,
        in which -1 is an unknown label.
        """
        if self.loss_spans_ranks:  # Cancel the weight that `fit` gives this rank's shard.
            sample_count = torch.full((), float(len(targets)), device=targets.device)
            loss: Tensor = model(inputs, labels=targets).loss
            return loss * all_reduce_mean(sample_count) / sample_count
        if self.own_loss:
            return cast(Tensor, model(inputs, labels=targets).loss)
        if targets.ndim == 2:
            criterion = AsymmetricLoss(gamma_pos=0, ignore_index=UNKNOWN)
            return cast(Tensor, criterion(call_model(model, inputs), targets))
        return F.cross_entropy(call_model(model, inputs), targets)

    def metrics(self, logits: Tensor, targets: Tensor, task: Task) -> dict[str, float]:
        """Return further metrics of validation `logits`. A comparison shows them for every head."""
        return {}

    def plots(
        self, logits: Mapping[str, Tensor], targets: Tensor, task: Task
    ) -> dict[str, "Figure"]:
        """Return further plots by file stem, from every head's validation `logits` by name."""
        return {}
