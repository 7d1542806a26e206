"""Finding likely label errors from out-of-fold probabilities: `mlkernels audit`."""

import logging
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import torch
from torch import nn

from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, LabelledImages, check_images
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.evaluation.blocks import BLOCK_NUMEL
from mlkernels.recipes.evaluation.logit_file import LogitFile
from mlkernels.recipes.evaluation.suspects import DEFAULT_LIMIT, Audit, rank_suspects
from mlkernels.recipes.heads import Recipe
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.train import get_training_splits, select_recipes
from mlkernels.recipes.training.trainer import Trainer

logger = logging.getLogger(__name__)

DEFAULT_FOLD_COUNT = 5

# With fewer positives, a head that lacks one of them has hardly seen the class.
_MIN_POSITIVES = 3

_Heads = list[tuple[Recipe, nn.Module]]


def audit_labels(
    data: Data,
    backbone: Backbone,
    settings: Settings | None = None,
    *,
    cache: Path | str,
    fold_count: int = DEFAULT_FOLD_COUNT,
    limit: int = DEFAULT_LIMIT,
) -> Audit:
    """Rank the labels of `data` that heads trained on the other images contradict.

    A linear head and ML-Decoder are trained for each fold of the training images, and their logits
    are averaged and calibrated. A validation split is scored by the heads of all folds. An error
    that most images of a class share is learned, and so is not found.

    Args:
        data: From `load_data`.
        backbone: The model whose features the heads are trained on.
        settings: The budget of each head. Learning rates are not searched.
        cache: The directory of the features, which `train_classifier` shares.
        fold_count: The number of folds, at least 2.
        limit: The maximum number of suspects.

    Returns:
        The labels with a probability below 0.5, the least probable first. Its `save` method writes
        the CSV file and the page.
    """
    settings = settings or Settings()
    if fold_count < 2 or limit < 1:
        raise InputError(f"expected fold_count >= 2 and limit >= 1, got {fold_count} and {limit}")
    if settings.finetune:
        raise InputError("settings.finetune must be False: the audit runs on cached features")
    images, val_images = get_training_splits(data)
    rare_classes = torch.tensor(images.class_counts()) < _MIN_POSITIVES
    if rare_classes.all():
        raise InputError(f"No class has the {_MIN_POSITIVES} training images that an audit takes")
    if names := [images.class_names[index] for index in rare_classes.nonzero().flatten()]:
        message = "The positive labels of classes with fewer than %d are not audited: %s"
        logger.warning(message, _MIN_POSITIVES, format_list(names))
    trainer = Trainer.from_backbone(
        backbone, images, settings, cache, val_images=val_images, fold_count=fold_count
    )
    recipes = select_recipes(backbone, trainer, logit_adjustment=False)
    if not any(trainer.images.subset(trainer.held_out_indices).class_counts()):
        raise InputError("Too few distinct labeled images to hold any out")
    check_images(data)

    with LogitFile(len(images.class_names)) as logits:
        scored_images = append_out_of_fold_logits(logits, trainer, recipes)
        suspects = rank_suspects(logits, scored_images, limit, rare_classes.numpy())
    return Audit(
        suspects, images.multi_label, data.get_display_path, trainer.preprocessing.bit_depth
    )


def append_out_of_fold_logits(
    logits: LogitFile, trainer: Trainer, recipes: Sequence[Recipe]
) -> LabelledImages:
    """Append each image's mean logits of heads not trained on it, and return the images."""
    images, val_images, settings = trainer.images, trainer.val_images, trainer.settings
    all_heads: _Heads = []
    for number, (train_indices, held_out_indices) in enumerate(trainer.folds, 1):
        logger.info("Fold %d of %d", number, len(trainer.folds))
        heads = [(r, trainer.train(r, settings.lr or r.lr, train_indices)[0]) for r in recipes]
        _append_mean_logits(logits, trainer, heads, images, held_out_indices)
        all_heads += heads
    scored_images = images.subset(trainer.held_out_indices)
    if val_images:
        _append_mean_logits(logits, trainer, all_heads, val_images, range(len(val_images)))
        scored_images = scored_images.concatenate(val_images)
    return scored_images


def _append_mean_logits(
    logits: LogitFile,
    trainer: Trainer,
    heads: _Heads,
    images: LabelledImages,
    indices: Sequence[int],
) -> None:
    for chunk in batched(indices, max(1, 4 * BLOCK_NUMEL // logits.num_classes)):
        logit_sum = torch.zeros(len(chunk), logits.num_classes)
        for recipe, head in heads:
            logit_sum += trainer.predict(recipe, head, images, chunk)
        if not logit_sum.isfinite().all():
            raise InputError("Training diverged. Give a lower --lr.")
        logits.append(logit_sum / len(heads))
