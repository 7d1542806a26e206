"""Training a classifier: candidate heads, their blend, and decision thresholds."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels import replace_head
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, LabelledImages, check_images
from mlkernels.recipes.data.sparse_labels import Labels
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation import fit_thresholds, score
from mlkernels.recipes.evaluation.metrics import BALANCED_ACCURACY
from mlkernels.recipes.heads import get_recipe
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.tagger.blend import Blend, fit_blend, supports_adjustment
from mlkernels.recipes.tagger.group import GroupRecipe
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.trainer import Trainer

logger = logging.getLogger(__name__)

MODEL_COLUMN = "model"
"""The key of the returned model in `TrainingResult.metrics`, beside the heads' names."""

# Single-label data is long-tailed if its largest class has this many times the images of its tenth
# percentile.
_MIN_IMBALANCE = 10
_DECODER_OPTIONS = {"embed_dim": 128, "ffn_dim": 340}
_SINGLE_LABEL_GROUPS = 16  # More queries cost time and do not raise single-label accuracy.
_RESNET_RESIDUAL_GAIN = 0.1  # Attention starts too weak on a backbone without layer normalization.


@dataclass(frozen=True)
class TrainingResult:
    """What `train_classifier` and `extend_classifier` return.

    Attributes:
        classifier: The trained model.
        metrics: The metrics of each head alone, and of `classifier` under the key `model`. They
            are of the user's validation set or, without one, of the held-out images used in tuning.
        val_logits: Each head's unadjusted logits `[n, N]` on the user's validation set, if any.
        blends: The function from the heads' logits to those behind each entry of `metrics`.
    """

    classifier: Classifier
    metrics: dict[str, dict[str, float]]
    val_logits: dict[str, Tensor] = field(default_factory=dict)
    blends: dict[str, Blend] = field(default_factory=dict)


def train_classifier(
    data: Data,
    backbone: Backbone,
    settings: Settings | None = None,
    *,
    cache: Path | str,
    recipe: Recipe | None = None,
    logit_adjustment: bool | None = None,
    checkpoint_directory: Path | None = None,
) -> TrainingResult:
    """Train a linear head and ML-Decoder, and blend them. On a long tail, ACE is trained too.

    Learning rates, blend weights and thresholds are fitted on a held-out fifth of the training set.
    The heads are then retrained on all of it. The user's validation set is only scored.

    Args:
        data: From `load_data`. A validation set that `load_data` held out is trained on too.
        backbone: The timm model that the heads are attached to.
        settings: The training budget. With `finetune`, learning rates are not searched.
        cache: The directory in which the frozen backbone's features are stored.
        recipe: Train this head only.
        logit_adjustment: Whether to optimize for equally frequent classes. By default, on
            long-tailed single-label data.
        checkpoint_directory: If given, a repeated call resumes from the checkpoints there.

    Returns:
        The classifier and its metrics.
    """
    settings = settings or Settings()
    train_images, val_images = get_training_splits(data)
    torch.manual_seed(settings.seed)  # The same backbone on all ranks, even if not pretrained.
    trainer = Trainer(backbone.create(), train_images, settings, cache, checkpoint_directory)
    log_prior = _get_log_prior(trainer, recipe, logit_adjustment)
    recipes = [recipe] if recipe else _select_recipes(trainer, log_prior is not None)
    for candidate in recipes:
        trainer.validate_recipe(candidate)
    targets = trainer.held_out_targets
    check_images(data)

    lrs, held_out_logits = tune_heads(trainer, recipes, log_prior)
    blends = {n: fit_blend({n: z}, targets, log_prior) for n, z in held_out_logits.items()}
    blend = blends[MODEL_COLUMN] = fit_blend(held_out_logits, targets, log_prior)
    thresholds = {
        name: fit_thresholds(b.combine_logits(held_out_logits), targets)
        if targets.ndim == 2
        else None
        for name, b in blends.items()
    }

    # A head outside the blend is retrained only to be scored beside it.
    recipes = [r for r in recipes if r.name in (blends if val_images else blend.weights)]
    model, val_logits = _train_model(trainer, recipes, lrs, blend, val_images)
    logits, labels = (val_logits, val_images.labels) if val_images else (held_out_logits, targets)
    metrics = {
        name: compute_metrics(b.combine_logits(logits), labels, thresholds[name])
        for name, b in blends.items()
    }
    summary = {
        "blend_weights": blend.weights,
        "logit_adjustment": blend.adjustment,
        "learning_rates": lrs,
    }
    model_thresholds = thresholds[MODEL_COLUMN]
    classifier = Classifier(
        model,
        trainer.task,
        trainer.preprocessing,
        None if model_thresholds is None else model_thresholds.tolist(),
        {"training": summary},
    )
    return TrainingResult(classifier, metrics, val_logits, blends)


def get_training_splits(data: Data) -> tuple[LabelledImages, LabelledImages | None]:
    """Return every image that may be trained on, and the user's own validation set, if any."""
    if data.val_is_held_out:
        # In path order, so that the split which `load_data` made leaves no trace in the model.
        images = data.train.concatenate(data.val)
        return images.subset(sorted(range(len(images)), key=images.paths.__getitem__)), None
    return data.train, data.val


def compute_metrics(logits: Tensor, targets: Labels, thresholds: Tensor | None) -> dict[str, float]:
    """Return `score(logits, targets)` and, with `thresholds` `[N]`, micro-F1."""
    metrics = score(logits, targets)
    if thresholds is not None:
        metrics["micro-F1"] = score(logits, targets, thresholds)["micro-F1"]
    return metrics


def tune_heads(
    trainer: Trainer, recipes: Sequence[Recipe], log_prior: Tensor | None = None
) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Return each head's learning rate and its held-out logits, without heads that diverged."""
    settings, targets = trainer.settings, trainer.held_out_targets
    lrs = {recipe.name: settings.lr or recipe.lr for recipe in recipes}
    logits: dict[str, Tensor] = {}

    def score_adjusted(values: Tensor) -> float:
        if not values.isfinite().all():
            return math.nan
        adjusted = fit_blend({"": values}, targets, log_prior).combine_logits({"": values})
        return score(adjusted, targets)[BALANCED_ACCURACY]

    for recipe in _group_recipes(trainer, recipes, lrs):
        if settings.lr or settings.finetune:
            logits |= _split_logits(
                recipe, trainer.run_trial(recipe, lrs.get(recipe.name, recipe.lr))
            )
        else:
            search = trainer.search(recipe, None if log_prior is None else score_adjusted)
            lrs[recipe.name], logits[recipe.name] = search.lr, search.logits

    diverged = [name for name, values in logits.items() if not values.isfinite().all()]
    message = ", ".join(f"{name} diverged at lr={lrs[name]:g}" for name in diverged)
    if len(diverged) == len(logits):
        raise InputError(f"{message}. Give a lower --lr.")
    if diverged:
        logger.warning("Excluded from the blend: %s", message)
    return lrs, {name: values for name, values in logits.items() if name not in diverged}


def train_on_all_images(trainer: Trainer, recipe: Recipe, lr: float) -> nn.Module:
    """Train `recipe` on the whole training set, and raise `InputError` if it diverges."""
    module, _ = trainer.train(recipe, lr)
    if not all(parameter.isfinite().all() for parameter in module.parameters()):
        raise InputError(f"{recipe.name} diverged on the whole training set. Give a lower --lr.")
    return module


def _train_model(
    trainer: Trainer,
    recipes: Sequence[Recipe],
    lrs: Mapping[str, float],
    blend: Blend,
    val_images: LabelledImages | None,
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Train on all images, and return the blended model and each head's validation logits."""
    heads: dict[str, nn.Module] = {}
    val_logits: dict[str, Tensor] = {}
    for recipe in _group_recipes(trainer, recipes, lrs):
        module = train_on_all_images(trainer, recipe, lrs.get(recipe.name, recipe.lr))
        if val_images:
            val_logits |= _split_logits(recipe, trainer.predict(recipe, module, val_images))
        model = trainer.assemble_model(recipe, module)
        head: Any = recipe.head_of(model)
        if isinstance(recipe, GroupRecipe):
            heads |= zip((member.name for member in recipe.recipes), head.heads, strict=True)
        else:
            heads[recipe.name] = head
    for name in blend.weights:
        blend.adjust_head(heads[name])
    if len(heads) > 1:
        model = replace_head(model, head=lambda _: blend.build_head(heads))
    return model.eval(), val_logits


def _select_recipes(trainer: Trainer, is_long_tailed: bool) -> list[Recipe]:
    options: dict[str, float] = dict(_DECODER_OPTIONS)
    if not trainer.task.multi_label:
        options["num_groups"] = _SINGLE_LABEL_GROUPS
    if not any(isinstance(module, nn.LayerNorm) for module in trainer.backbone.modules()):
        options["residual_gain"] = _RESNET_RESIDUAL_GAIN
    recipes = [get_recipe("linear"), get_recipe("ml-decoder", **options)]
    # ACE has its own optimizer, so it cannot share a fine-tuned backbone with the others.
    if is_long_tailed and not trainer.settings.finetune:
        recipes.append(get_recipe("ace", num_experts=min(3, trainer.task.num_classes)))
    return recipes


def _get_log_prior(trainer: Trainer, recipe: Recipe | None, enabled: bool | None) -> Tensor | None:
    """Return the centered log class frequencies `[N]` if logit adjustment applies."""
    task = trainer.task
    counts = torch.tensor(task.class_counts).clamp(min=1).float()
    if recipe:
        trainer.validate_recipe(recipe)
    is_supported = not task.multi_label and (
        recipe is None or supports_adjustment(recipe.head_of(trainer.build_model(recipe)))
    )
    if enabled and not is_supported:
        raise InputError(
            "logit adjustment needs single-label data and a linear, ml-decoder or ace head"
        )
    if enabled is None:
        enabled = is_supported and bool(counts.max() >= _MIN_IMBALANCE * counts.quantile(0.1))
        if enabled:
            logger.info(
                "The classes are long-tailed, so the model is tuned for balanced accuracy. "
                "--no-logit-adjustment tunes it for the training set's class frequencies."
            )
    return counts.log() - counts.log().mean() if enabled else None


def _group_recipes(
    trainer: Trainer, recipes: Sequence[Recipe], lrs: Mapping[str, float]
) -> Sequence[Recipe]:
    """Return one recipe for each training run: heads share a backbone that is fine-tuned."""
    if trainer.settings.finetune and len(recipes) > 1:
        return [GroupRecipe(tuple(recipes), tuple(lrs[recipe.name] for recipe in recipes))]
    return recipes


def _split_logits(recipe: Recipe, logits: Tensor) -> dict[str, Tensor]:
    if isinstance(recipe, GroupRecipe):
        return {member.name: logits[:, index] for index, member in enumerate(recipe.recipes)}
    return {recipe.name: logits}
