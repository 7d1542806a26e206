"""Training a ready-to-use classifier, as `mlkernels train` does."""

import logging
from pathlib import Path

import torch
from torch import nn

from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, LabelledImages, Task, check_images
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads import Recipe, get_recipe
from mlkernels.recipes.heads.open_vocabulary import get_text_model, has_informative_names
from mlkernels.recipes.training.output_layers import supports_rescaling
from mlkernels.recipes.training.pipeline import (
    MODEL_COLUMN,
    PipelineOptions,
    TrainingResult,
    run_pipeline,
)
from mlkernels.recipes.training.settings import Settings
from mlkernels.recipes.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Single-label data is long-tailed if its largest class has this many times the images of its tenth
# percentile.
_MIN_IMBALANCE = 10
_DECODER_OPTIONS = {"embed_dim": 128, "ffn_dim": 340}
_SINGLE_LABEL_GROUPS = 16  # More queries cost time and do not raise single-label accuracy.
_RESNET_RESIDUAL_GAIN = 0.1  # Attention starts too weak on a backbone without layer normalization.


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

    A backbone with a text encoder adds an open-vocabulary head, which needs one image a class.

    Learning rates, blend weights, calibration and thresholds are fitted on held-out training
    images. The heads are then retrained on all of them. The user's validation set is only scored.

    Args:
        data: From `load_data`. A validation set that `load_data` held out is trained on too.
        backbone: The model that the heads are attached to.
        settings: The training budget. With `finetune`, learning rates are not searched.
        cache: The directory in which the frozen backbone's features are stored.
        recipe: Train this head only.
        logit_adjustment: Whether to optimize for equally frequent classes. By default, on
            long-tailed single-label data whose held-out images show that it helps.
        checkpoint_directory: If given, a repeated call resumes from the checkpoints there.

    Returns:
        The classifier and its metrics.
    """
    settings = settings or Settings()
    images, val_images = get_training_splits(data)
    trainer = Trainer.from_backbone(
        backbone, images, settings, cache, checkpoint_directory, val_images=val_images
    )
    recipes = [recipe] if recipe else select_recipes(backbone, trainer, logit_adjustment)
    trainer.validate_recipes(recipes)
    can_adjust = not images.multi_label and supports_rescaling(trainer.build_head(recipes[0]))
    if logit_adjustment and not can_adjust:
        raise InputError("logit adjustment needs single-label data and a built-in head")
    log_prior = None
    if can_adjust and _may_adjust(trainer.task, logit_adjustment):
        log_counts = torch.tensor(trainer.task.class_counts).clamp(min=1).log()
        log_prior = log_counts - log_counts.mean()
    check_images(data)

    options = PipelineOptions(
        search=not settings.finetune, log_prior=log_prior, force_adjustment=bool(logit_adjustment)
    )
    result = run_pipeline(trainer, recipes, options)
    if logit_adjustment is None and result.blends[MODEL_COLUMN].adjustment:
        logger.info(
            "The classes are long-tailed, and the model is tuned for balanced accuracy. "
            "--no-logit-adjustment tunes it for the training set's class frequencies."
        )
    return result


def get_training_splits(data: Data) -> tuple[LabelledImages, LabelledImages | None]:
    """Return every image that may be trained on, and the user's own validation set, if any."""
    if data.val_is_held_out:
        # In path order, so that the split which `load_data` made leaves no trace in the model.
        images = data.train.concatenate(data.val)
        return images.subset(sorted(range(len(images)), key=images.paths.__getitem__)), None
    return data.train, data.val


def select_recipes(
    backbone: Backbone, trainer: Trainer, logit_adjustment: bool | None = None
) -> list[Recipe]:
    """Return the candidates for the default blend on the data of `trainer`."""
    options: dict[str, float] = dict(_DECODER_OPTIONS)
    if not trainer.task.multi_label:
        options["num_groups"] = _SINGLE_LABEL_GROUPS
    if not any(isinstance(module, nn.LayerNorm) for module in trainer.backbone.modules()):
        options["residual_gain"] = _RESNET_RESIDUAL_GAIN
    recipes = [get_recipe("linear"), get_recipe("ml-decoder", **options)]
    # ACE has its own optimizer, so it cannot share a fine-tuned backbone with the others.
    if _may_adjust(trainer.task, logit_adjustment) and not trainer.settings.finetune:
        recipes.append(get_recipe("ace", num_experts=min(3, trainer.task.num_classes)))
    if trainer.settings.finetune or not get_text_model(trainer.backbone):
        return recipes

    recipe = get_recipe("open-vocabulary")
    trainer.validate_recipes([recipe])
    if trainer.can_tune([recipe]) and not trainer.is_few_shot:
        return [*recipes, recipe]
    # Too few images to fit a blend, but the untrained head can be scored on all of them.
    if trainer.can_tune([]):  # The other heads need held-out images.
        head = trainer.build_head(recipe).to(trainer.settings.device)
        features = trainer.get_features(trainer.images, pooled=False)
        if not has_informative_names(head, features, trainer.settings.batch_size):
            logger.info("The class names do not describe the images, so they are not used")
            return recipes
    return [recipe]


def _may_adjust(task: Task, logit_adjustment: bool | None) -> bool:
    counts = torch.tensor(task.class_counts).clamp(min=1).float()
    is_long_tailed = bool(counts.max() >= _MIN_IMBALANCE * counts.quantile(0.1))
    return not task.multi_label and (
        is_long_tailed if logit_adjustment is None else logit_adjustment
    )
