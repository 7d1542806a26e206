"""Training some classes of a model without changing the logits of the others: `train --from`."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from mlkernels import ACEHead, FusedMLDecoder, OpenVocabularyHead, replace_head
from mlkernels.heads.concatenated import append_linear_classes
from mlkernels.heads.linear import LinearHead
from mlkernels.interop.add_classes import add_classes
from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.recipes.backbone import convert_loading_errors
from mlkernels.recipes.data import UNKNOWN, Data, LabelledImages, Task, check_images
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.evaluation import score
from mlkernels.recipes.heads.open_vocabulary import (
    OpenVocabulary,
    find_open_vocabulary_head,
    fit_head_correction,
)
from mlkernels.recipes.heads.recipe import ParamGroups, Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.training.output_layers import iter_output_layers, rescale_logits
from mlkernels.recipes.training.pipeline import (
    MODEL_COLUMN,
    PipelineOptions,
    TrainingResult,
    run_pipeline,
)
from mlkernels.recipes.training.settings import Settings
from mlkernels.recipes.training.train import get_training_splits
from mlkernels.recipes.training.trainer import Trainer

logger = logging.getLogger(__name__)


def extend_classifier(
    classifier: Classifier,
    data: Data,
    settings: Settings | None = None,
    *,
    cache: Path | str,
    checkpoint_directory: Path | None = None,
    update: bool = False,
) -> TrainingResult:
    """Add the classes of `data` that `classifier` lacks, or improve existing ones.

    Only the output weights of those classes are trained and recalibrated. The other classes keep
    their logits and thresholds, so multi-label `data` need not label them. Single-label `data` must
    include images of existing classes.

    Args:
        classifier: A model with a linear or open-vocabulary head, ML-Decoder, ACE or a blend. It
            is not changed.
        data: From `load_data`.
        settings: The training budget, without `finetune`.
        cache: The directory in which the backbone's features are stored.
        checkpoint_directory: If given, a repeated call resumes from the checkpoints there.
        update: Also retrain the existing classes that `data` has images of. This is implied if
            `data` has no new class.

    Returns:
        A new classifier, with new classes last. Multi-label metrics cover the trained classes only.
    """
    settings, old_task = settings or Settings(), classifier.task
    if settings.finetune:
        raise InputError("--finetune would change the existing classes' logits; omit it")
    if data.train.multi_label and not old_task.multi_label:
        raise InputError("The model is single-label, but the data is multi-label")
    names = list(dict.fromkeys([*old_task.class_names, *data.train.class_names]))
    new_names = names[old_task.num_classes :]
    images, val_images = get_training_splits(data)
    images = _align_classes(images, old_task, names)
    counts = torch.tensor(images.class_counts())
    is_new = torch.arange(len(names)) >= old_task.num_classes
    is_trained = is_new | (counts > 0) if update or not new_names else is_new
    _validate_negatives(images, is_new, is_trained)
    for action, mask in (("Adding", is_new), ("Retraining", is_trained & ~is_new)):
        if selected := _select_names(names, mask):
            logger.info(
                "%s %d of %d classes: %s", action, len(selected), len(names), format_list(selected)
            )

    torch.manual_seed(settings.seed)
    model = _add_untrained_classes(classifier, new_names)
    float_model = copy.deepcopy(model).float()  # `model` keeps its dtypes.
    old_counts = F.pad(torch.tensor(old_task.class_counts), (0, len(new_names)))
    total_counts = old_counts + counts * is_trained
    offsets = None
    if not old_task.multi_label:
        # Without these, a class would be favored for its frequency in `data`. A model with logit
        # adjustment assumes equal frequencies.
        is_balanced = classifier.training_summary.get("logit_adjustment")
        offsets = (counts.clamp(min=1) / (1 if is_balanced else total_counts.clamp(min=1))).log()
    # Softmax couples all classes, but each multi-label class is a problem of its own.
    is_output = is_trained if old_task.multi_label else torch.ones_like(is_trained)
    head = _PartialHead(float_model.get_classifier(), is_trained, is_output)
    recipe_class = _CorrectionRecipe if find_open_vocabulary_head(head.head) else _PartialRecipe
    recipe = recipe_class(head, None if offsets is None else offsets.tolist(), is_trained.tolist())
    trainer = Trainer(
        float_model,
        _select_classes(images, is_output),
        settings,
        cache,
        checkpoint_directory,
        preprocessing=classifier.preprocessing,
        val_images=val_images
        and _select_classes(_align_classes(val_images, old_task, names), is_output),
        metadata=classifier.metadata,
    )
    trainer.validate_recipes([recipe])
    check_images(data)
    options = PipelineOptions(
        compute_score=recipe.compute_score, calibrate=torch.equal(is_output, is_trained)
    )
    result = run_pipeline(trainer, [recipe], options)

    trained: Any = result.classifier.model
    model.get_classifier().load_state_dict(trained.get_classifier().head.state_dict())
    summary = {**classifier.training_summary}
    for key in ("metrics", "metrics_source"):
        summary.pop(key, None)
        if key in result.classifier.training_summary:
            summary[key] = result.classifier.training_summary[key]
    if not is_output.all() and "metrics" in summary:
        summary["metrics_source"] += f", for the {is_output.sum()} classes that were trained"
    model.class_names, model.thresholds = names, None
    if result.classifier.thresholds:
        thresholds = [*classifier.get_thresholds(), *[DEFAULT_THRESHOLD] * len(new_names)]
        by_name = dict(zip(trainer.task.class_names, result.classifier.thresholds, strict=True))
        model.thresholds = [by_name.get(*item) for item in zip(names, thresholds, strict=True)]
    extended = Classifier(
        model.eval(),
        Task(names, total_counts.tolist(), old_task.multi_label),
        trainer.preprocessing,
        model.thresholds,
        {**classifier.metadata, "training": summary},
    )
    metrics = {name: values for name, values in result.metrics.items() if name == MODEL_COLUMN}
    return replace(result, classifier=extended, metrics=metrics)


class _PartialHead(nn.Module):
    """Returns the logits `is_output` of `head`, and trains only the output rows `is_trained`."""

    def __init__(self, head: nn.Module, is_trained: Tensor, is_output: Tensor) -> None:
        super().__init__()
        self.head, self.is_trained = head.requires_grad_(False), is_trained
        self.output_indices = nn.Buffer(is_output.nonzero()[:, 0])
        self.out_features = len(self.output_indices)
        has_layer = torch.zeros_like(is_trained)
        for layer, start in iter_output_layers(head):
            if isinstance(layer, LinearHead | FusedMLDecoder | OpenVocabularyHead):
                layer.weight.requires_grad_()
                layer.bias.requires_grad_()
                has_layer[start : start + layer.out_features] = True
        if not has_layer[is_trained].all():
            raise InputError("The classes of an ace head cannot be updated. Train a new model.")

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(x)
        return logits.index_select(1, self.output_indices)

    def mask_gradients(self) -> None:
        """Register hooks that zero the gradients of the rows that are not trained."""
        for layer, start in iter_output_layers(self.head):
            for parameter in layer.parameters(recurse=False):
                if parameter.requires_grad:
                    mask = self.is_trained[start : start + len(parameter)].to(parameter.device)
                    mask = mask if parameter.ndim == 1 else mask[:, None]
                    parameter.register_hook(mask.mul)

    def rescale_logits(self, scale: Tensor, bias: Tensor) -> None:
        indices, ones = self.output_indices.cpu(), torch.ones(len(self.is_trained))
        rescale_logits(
            self.head, ones.index_copy(0, indices, scale), (0 * ones).index_copy(0, indices, bias)
        )


@dataclass(frozen=True)
class _PartialRecipe(Recipe):
    """Trains a copy of `initial_head`.

    Attributes:
        offsets: Added to single-label logits in the loss: the log of each class's count in the
            data over the count that the model assumes.
        is_trained: Distinguishes the checkpoints of runs that train other classes.
    """

    initial_head: _PartialHead = field(repr=False)
    offsets: Sequence[float] | None
    is_trained: Sequence[bool]

    name = "output layer"
    lr: ClassVar[float | None] = 1e-2

    def head(self, in_features: int, task: Task) -> nn.Module:
        return copy.deepcopy(self.initial_head)

    def param_groups(self, head: Any, lr: float) -> ParamGroups:
        head.mask_gradients()
        # With no gradient and no weight decay, AdamW leaves a row exactly as it is.
        return [{"params": list(head.parameters()), "lr": lr, "weight_decay": 0.0}]

    def loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        if self.offsets is None:
            return super().loss(model, inputs, targets)
        offsets = torch.tensor(self.offsets, device=targets.device)
        return F.cross_entropy(model(inputs) + offsets, targets)

    def compute_score(self, logits: Tensor, labels: Any) -> float:
        """Return the held-out score that the learning-rate search maximizes."""
        if self.offsets is None:
            return score(logits, labels)["mAP"]
        # The loss breaks ties: accuracy is constant while no new class is predicted yet.
        logits = logits + torch.tensor(self.offsets)
        return score(logits, labels)["top-1"] - 1e-3 * F.cross_entropy(logits, labels).item()


@dataclass(frozen=True)
class _CorrectionRecipe(_PartialRecipe):
    """Corrects the logits through the open-vocabulary head, which works from one image a class."""

    name = "output layer"
    lr = None
    min_tuning_images = OpenVocabulary.min_tuning_images

    def fit_head(self, head: Any, examples: Dataset[Any], settings: Any) -> None:
        options = {}
        if self.offsets is not None:
            options = {"is_trained": head.is_trained, "offsets": torch.tensor(self.offsets)}
        correction = fit_head_correction(head, examples, settings.batch_size, **options)
        head.rescale_logits(correction.scale, correction.bias)
        member, blend_weight = find_open_vocabulary_head(head.head)  # type: ignore[misc]
        member.weight.data[head.output_indices] += correction.weight.to(member.bias) / blend_weight


def _add_untrained_classes(classifier: Classifier, new_names: Sequence[str]) -> Any:
    """Return a copy of the model on the CPU with the classes `new_names`, or raise `InputError`."""
    if getattr(classifier.model, "has_experts", False):
        raise InputError("Classes cannot be added after add_experts. Train a new model.")
    model: Any = copy.deepcopy(classifier.model).cpu()
    head = model.get_classifier()
    for layer, _ in iter_output_layers(head):
        if not isinstance(layer, LinearHead | FusedMLDecoder | OpenVocabularyHead | ACEHead):
            raise InputError(
                "--from needs the heads linear, ml-decoder, open-vocabulary or ace, but the "
                f"model's head is a {type(layer).__name__}. Train a new model on all classes."
            )
    if new_names and isinstance(head, ACEHead):
        return replace_head(model, head=lambda _: append_linear_classes(head, len(new_names)))
    if not new_names:
        return model
    if not (found := find_open_vocabulary_head(head)):
        return add_classes(model, len(new_names))
    member, blend_weight = found
    with convert_loading_errors(f"Cannot embed the new class names with {member.text_model}"):
        add_classes(model, len(new_names), class_names=new_names)
    # A new class starts from its name alone, without the random rows of the blend's other heads.
    is_old = (torch.arange(head.out_features) < classifier.task.num_classes).float()
    new_scale = member.scale.data[-1] / (blend_weight if classifier.task.multi_label else 1)
    rescale_logits(head, is_old, 0 * is_old)
    member.scale.data[-len(new_names) :] = new_scale
    return model


def _align_classes(images: LabelledImages, task: Task, names: Sequence[str]) -> LabelledImages:
    return (images.to_multi_label() if task.multi_label else images).with_classes(names, UNKNOWN)


def _select_classes(images: LabelledImages, mask: Tensor) -> LabelledImages:
    if mask.all():
        return images
    labels = images.sparse_labels.select_classes(mask)
    return LabelledImages(images.paths, labels, _select_names(images.class_names, mask))


def _select_names(names: Sequence[str], mask: Tensor) -> list[str]:
    return [names[index] for index in mask.nonzero()[:, 0].tolist()]


def _validate_negatives(images: LabelledImages, is_new: Tensor, is_trained: Tensor) -> None:
    """Reject data from which a class would be learned as present in unrelated images."""
    names, labels = images.class_names, images.sparse_labels
    if not is_trained.any():
        raise InputError("The data has no positive label, so there is no class to retrain")
    if constant := _select_names(names, is_trained & torch.from_numpy(labels.count(0) == 0)):
        raise InputError(
            f"No image is a negative of {format_list(constant)}. Add images without it."
        )
    if images.multi_label:
        # Retraining all classes is ordinary training, whose images define the model's domain.
        mask = is_new if is_trained.all() else is_trained
        if labels.select_classes(mask).positives.sum(1).all():
            raise InputError(
                f"Every image has one of the labels {format_list(_select_names(names, mask))}, so "
                "they would be predicted for unrelated images. Add images with none of them."
            )
        return
    missing = _select_names(names, ~is_new & torch.from_numpy(labels.count(1) == 0))
    if len(missing) == (~is_new).sum():
        raise InputError(
            "The data has no image of the model's existing classes, so a new class would be "
            f"predicted for all of them. Add images of {format_list(missing)}."
        )
    if missing and not torch.equal(is_trained, is_new):
        raise InputError(
            "Retraining a single-label model needs images of all its classes, or the others would "
            f"be predicted in their place. Add images of {format_list(missing)}."
        )
    if missing:
        logger.warning(
            "Classes with no image, which may be predicted as a new class: %s", format_list(missing)
        )
