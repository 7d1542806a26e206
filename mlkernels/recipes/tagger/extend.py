"""Adding classes to a trained classifier without changing the logits of its existing classes."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlkernels import ACEHead, FusedMLDecoder, replace_head
from mlkernels.heads.blend import BlendedHead
from mlkernels.heads.concatenated import ConcatenatedHead, append_linear_classes
from mlkernels.heads.linear import LinearHead
from mlkernels.interop.add_classes import add_classes
from mlkernels.recipes.data import Data, LabelledImages, Task, check_images
from mlkernels.recipes.data.sparse_labels import Labels, SparseLabels
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.evaluation import fit_thresholds, score
from mlkernels.recipes.heads.recipe import ParamGroups, Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.tagger.train import (
    MODEL_COLUMN,
    TrainingResult,
    compute_metrics,
    get_training_splits,
    train_on_all_images,
)
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.trainer import Trainer

logger = logging.getLogger(__name__)


def extend_classifier(
    classifier: Classifier,
    data: Data,
    settings: Settings | None = None,
    *,
    cache: Path | str,
    checkpoint_directory: Path | None = None,
) -> TrainingResult:
    """Add the classes of `data` that `classifier` lacks, and train only their output weights.

    The existing classes keep their logits and thresholds, so multi-label `data` need not label
    them. Single-label `data` must include images of existing classes.

    Args:
        classifier: A model with a linear head, ML-Decoder, ACE or a blend. It is not changed.
        data: From `load_data`.
        settings: The training budget, without `finetune`.
        cache: The directory in which the backbone's features are stored.
        checkpoint_directory: If given, a repeated call resumes from the checkpoints there.

    Returns:
        A new classifier, with the new classes last. Multi-label metrics cover the new classes only.
    """
    settings = settings or Settings()
    if settings.finetune:
        raise InputError("--finetune would change the existing classes' logits; omit it")
    old_task = classifier.task
    old_count, old_names = old_task.num_classes, set(old_task.class_names)
    new_names = [name for name in data.train.class_names if name not in old_names]
    if not new_names:
        raise InputError("The data has no class that the model lacks")
    images, val_images = get_training_splits(data)
    images = _align_labels(images, old_task, new_names)
    val_images = val_images and _align_labels(val_images, old_task, new_names)
    _validate_negatives(images, old_count)

    torch.manual_seed(settings.seed)
    model = _add_untrained_classes(classifier.model, len(new_names))
    float_model = copy.deepcopy(model).float()  # `model` keeps its dtypes.
    offsets = None if old_task.multi_label else _compute_prior_offsets(classifier, images)
    recipe = _NewClassRecipe(Recipe().head_of(float_model), len(new_names), offsets)
    trainer = Trainer(
        float_model, images, settings, cache, checkpoint_directory, classifier.preprocessing
    )
    first_column = old_count if old_task.multi_label else 0
    targets = trainer.held_out_targets[..., first_column:]
    if not targets.any() and old_task.multi_label:
        raise InputError(
            f"Too few images have the labels {format_list(new_names)} for a held-out set"
        )
    check_images(data)

    def score_held_out(logits: Tensor) -> float:
        if offsets is None:
            return score(logits[:, first_column:], targets)["mAP"]
        # The loss breaks ties: accuracy is constant while no new class is predicted yet.
        logits = logits + torch.tensor(offsets)
        return score(logits, targets)["top-1"] - 1e-3 * F.cross_entropy(logits, targets).item()

    if settings.lr:
        lr, logits = settings.lr, trainer.run_trial(recipe, settings.lr)
    else:
        search = trainer.search(recipe, score_held_out)
        lr, logits = search.lr, search.logits
    if not logits.isfinite().all():
        raise InputError(f"The new classes diverged at lr={lr:g}. Give a lower --lr.")
    thresholds = fit_thresholds(logits[:, first_column:], targets) if old_task.multi_label else None
    head = train_on_all_images(trainer, recipe, lr)
    labels: Labels = targets
    if val_images:
        logits, labels = trainer.predict(recipe, head, val_images), val_images.labels
        if isinstance(labels, SparseLabels):
            labels = labels.select_classes(slice(old_count, None))

    recipe.load_head(model, head.state_dict())
    model.class_names = list(images.class_names)
    if thresholds is not None:
        model.thresholds = classifier.get_thresholds() + thresholds.tolist()
    class_counts = [*old_task.class_counts, *trainer.task.class_counts[old_count:]]
    extended = replace(
        classifier,
        model=model.eval(),
        task=replace(trainer.task, class_counts=class_counts),
        thresholds=None if thresholds is None else model.thresholds,
    )
    metrics = compute_metrics(logits[:, first_column:], labels, thresholds)
    return TrainingResult(extended, {MODEL_COLUMN: metrics})


@dataclass(frozen=True)
class _NewClassRecipe(Recipe):
    """Trains the last `new_count` output rows of a copy of `initial_head`.

    Attributes:
        offsets: Added to single-label logits in the loss; see `_compute_prior_offsets`.
    """

    initial_head: nn.Module = field(repr=False)
    new_count: int
    offsets: Sequence[float] | None

    lr = 1e-2

    @property
    def name(self) -> str:
        return "new classes"

    def head(self, in_features: int, task: Task) -> nn.Module:
        head = copy.deepcopy(self.initial_head).requires_grad_(False)
        for layer in _iter_output_layers(head):
            for name in ("weight", "bias"):
                layer.get_parameter(name).requires_grad_()
        return head

    def param_groups(self, head: nn.Module, lr: float) -> ParamGroups:
        for parameter in head.parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(_keep_last_rows, row_count=self.new_count))
        # With no gradient and no weight decay, AdamW leaves a row exactly as it is.
        return [{"params": list(head.parameters()), "lr": lr, "weight_decay": 0.0}]

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.offsets is None:
            return super().loss(model, inputs, targets)
        offsets = torch.tensor(self.offsets, device=targets.device)
        return F.cross_entropy(model(inputs) + offsets, targets)


def _keep_last_rows(gradient: Tensor, row_count: int) -> Tensor:
    return torch.cat([torch.zeros_like(gradient[:-row_count]), gradient[-row_count:]])


def _add_untrained_classes(original: nn.Module, count: int) -> Any:
    """Return a copy of `original` on the CPU with `count` more classes, or raise `InputError`."""
    if getattr(original, "has_experts", False):
        raise InputError("Classes cannot be added after add_experts. Train a new model.")
    model = copy.deepcopy(original).cpu()
    head = Recipe().head_of(model)
    if isinstance(head, ACEHead):
        return replace_head(model, head=lambda _: append_linear_classes(head, count))
    list(_iter_output_layers(head))  # Raises for an unsupported head.
    return add_classes(model, count)


def _iter_output_layers(head: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules whose `weight` and `bias` end with a row for each added class."""
    if isinstance(head, BlendedHead):
        yield from _iter_output_layers(head.first)
        yield from _iter_output_layers(head.second)
    elif isinstance(head, ConcatenatedHead):
        yield from _iter_output_layers(head.second)
    elif isinstance(head, LinearHead | FusedMLDecoder):
        yield head
    elif not isinstance(head, ACEHead):  # Adding classes wraps it in a ConcatenatedHead.
        raise InputError(
            "Classes can be added to the heads linear, ml-decoder and ace, but the model's head "
            f"is a {type(head).__name__}. Train a new model on all classes."
        )


def _compute_prior_offsets(classifier: Classifier, images: LabelledImages) -> list[float]:
    """Return log(a class's count in `images` / the count that the model assumes) for each class.

    With these offsets in the loss, a new class is not favored because `images` has only a few
    examples of the existing ones. A model with logit adjustment assumes equal counts.
    """
    counts, old_counts = images.class_counts(), classifier.task.class_counts
    assumed_counts = [*old_counts, *counts[len(old_counts) :]]
    if classifier.training_summary.get("logit_adjustment"):
        assumed_counts = [1] * len(counts)
    return [
        math.log(max(count, 1) / max(assumed_count, 1))
        for count, assumed_count in zip(counts, assumed_counts, strict=True)
    ]


def _align_labels(images: LabelledImages, task: Task, new_names: Sequence[str]) -> LabelledImages:
    if images.multi_label and not task.multi_label:
        raise InputError("The model is single-label, but the data is multi-label")
    images = images.to_multi_label() if task.multi_label else images
    return images.with_classes([*task.class_names, *new_names])


def _validate_negatives(images: LabelledImages, old_count: int) -> None:
    """Reject data from which a new class would be learned as present in every image."""
    counts = list(zip(images.class_names, images.class_counts(), strict=True))
    if constant := [name for name, count in counts[old_count:] if count == len(images)]:
        raise InputError(
            f"Every image has the label {format_list(constant)}. Add images without it."
        )
    missing = [name for name, count in counts[:old_count] if count == 0]
    if images.multi_label or not missing:
        return
    if len(missing) == old_count:
        raise InputError(
            "The data has no image of the model's existing classes, so a new class would be "
            f"predicted for all of them. Add images of {format_list(missing)}."
        )
    logger.warning(
        "Classes with no image, which may be predicted as a new class: %s", format_list(missing)
    )
