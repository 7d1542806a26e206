"""Training recipes on one data set and one backbone."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain, compress
from pathlib import Path
from statistics import median
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Subset, default_collate

from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import Backbone, convert_to_extractor, preprocessing_for
from mlkernels.recipes.data import (
    FeatureDataset,
    LabelledImages,
    Labels,
    Task,
    cache_features,
    split,
    split_folds,
)
from mlkernels.recipes.data.features import hash_model
from mlkernels.recipes.data.sparse_labels import UNKNOWN, SparseLabels, to_sparse
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.images import Preprocessing, detect_bit_depth
from mlkernels.recipes.training.cost import Cost, measure_cost
from mlkernels.recipes.training.loop import fit, predict
from mlkernels.recipes.training.settings import Settings

MAX_LOGIT_COUNT = 2**25
"""The maximum size of a dense matrix of held-out or validation logits: 134 MB."""

_FOLD_COUNT = 5
_MAX_HELD_OUT_IMAGES = 10_000
# A small training set gets several folds, as long as a trial costs no more than one on this many.
_TRIAL_IMAGE_COUNT = 1500
_FEW_SHOT_IMAGE_COUNT, _FEW_SHOT_CLASS_SIZE, _FEW_SHOT_STEPS_PER_EPOCH = 100, 3, 8


class Trainer:
    """Trains a recipe's head on cached features or, with `settings.finetune`, its whole model.

    Args:
        backbone: A model from `Backbone.create`. It is copied, never changed.
        images: The training set.
        settings: The training budget.
        cache_directory: Where the frozen backbone's features are stored.
        checkpoint_directory: If given, each training run is checkpointed there, and an identical
            later run resumes from its checkpoint.
        preprocessing: By default, that of `backbone`.
        val_images: The user's validation set, which is never trained or tuned on.
        fold_count: Hold out every image, in this many folds.
        metadata: JSON data to save with the model.
    """

    def __init__(
        self,
        backbone: nn.Module,
        images: LabelledImages,
        settings: Settings,
        cache_directory: Path | str,
        checkpoint_directory: Path | None = None,
        *,
        preprocessing: Preprocessing | None = None,
        val_images: LabelledImages | None = None,
        fold_count: int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.backbone, self.images, self.settings = backbone, images, settings
        self.cache_directory, self.checkpoint_directory = cache_directory, checkpoint_directory
        self.val_images, self.fold_count, self.metadata = val_images, fold_count, metadata or {}
        self.task = Task(images.class_names, images.class_counts(), images.multi_label)
        self._preprocessing = preprocessing or preprocessing_for(backbone)
        # By (id(images), pooled). The value keeps the images alive, so that the id stays unique.
        self._features: dict[tuple[int, bool], tuple[LabelledImages, FeatureDataset]] = {}
        if images.multi_label and not images.sparse_labels.count(0).any():
            raise InputError(
                "No label is negative, so every class would be predicted for every image. Add "
                "images that lack a class, or read fewer cells as unknown."
            )

    @classmethod
    def from_backbone(
        cls,
        backbone: Backbone,
        images: LabelledImages,
        settings: Settings,
        *args: Any,
        **kwargs: Any,
    ) -> Self:
        """Create the model that `backbone` describes. The other arguments are the constructor's."""
        torch.manual_seed(settings.seed)  # The same backbone on all ranks, even if not pretrained.
        description = {key: getattr(backbone, key) for key in ("name", "image_size")}
        metadata = {"backbone": description | {"options": dict(backbone.options)}}
        return cls(backbone.create(), images, settings, *args, metadata=metadata, **kwargs)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing, with one bit depth for all 16-bit images of the data set."""
        paths = chain(self.images.paths, self.val_images.paths if self.val_images else ())
        bit_depth = self.settings.bit_depth or self._preprocessing.bit_depth
        return replace(self._preprocessing, bit_depth=bit_depth or detect_bit_depth(paths))

    @cached_property
    def is_few_shot(self) -> bool:
        """Whether held-out scores cannot rank learning rates or heads.

        Holding out one of a class's two images penalizes whatever learns from the other.
        """
        class_size = median([count for count in self.task.class_counts if count] or [0])
        return len(self.images) < _FEW_SHOT_IMAGE_COUNT and class_size < _FEW_SHOT_CLASS_SIZE

    @cached_property
    def folds(self) -> list[tuple[list[int], list[int]]]:
        """For each run of a trial, the indices that it trains on and those that it holds out."""
        images, seed = self.images, self.settings.seed
        if self.fold_count:
            return split_folds(images, self.fold_count, seed)
        fold_count = min(self.settings.max_folds, _TRIAL_IMAGE_COUNT // len(images))
        if fold_count < 2 or self.settings.finetune:
            max_count = min(_MAX_HELD_OUT_IMAGES, MAX_LOGIT_COUNT / self.task.num_classes)
            folds = [split(images, min(1 / _FOLD_COUNT, max_count / len(images)), seed)]
        else:
            folds = split_folds(images, _FOLD_COUNT, seed)[:fold_count]
        if not images.multi_label:  # No model can predict a class that it was not trained on.
            for index, (indices, held_out) in enumerate(folds):
                labels = images.targets
                is_untrained = ~torch.isin(labels[held_out], labels[indices])
                returned = set(compress(held_out, is_untrained.tolist()))
                folds[index] = sorted({*indices, *returned}), sorted({*held_out} - returned)
        return [fold for fold in folds if all(fold)]

    @cached_property
    def held_out_indices(self) -> list[int]:
        """The held-out indices of all folds, in the order of the rows of `run_trial`."""
        return [index for _, held_out in self.folds for index in held_out]

    @cached_property
    def held_out_labels(self) -> Labels:
        """The labels of `held_out_indices`, unknown for a class that their fold did not train."""
        if self.fold_count or not (self.images.multi_label and self.folds):
            return self.images.subset(self.held_out_indices).labels
        labels, blocks = self.images.sparse_labels.append_classes(1, UNKNOWN), []
        for indices, held_out in self.folds:
            # Counting such positives would favor a head that has learned nothing.
            is_trained = labels.select(indices).count(1)[:-1] > 0
            columns = np.where(is_trained, np.arange(len(is_trained)), len(is_trained))
            blocks.append(labels.select(held_out).select_classes(columns))
        return reduce(SparseLabels.concatenate, blocks)

    def can_tune(self, recipes: Sequence[Recipe]) -> bool:
        """Return whether images can be held out, and raise if not and `recipes` need a search."""
        has_positive = to_sparse(self.held_out_labels, self.task.num_classes).count(1).any()
        if has_positive and all(len(self.images) >= r.min_tuning_images for r in recipes):
            return True
        if self.settings.lr is None and any(recipe.lr for recipe in recipes):
            raise InputError(
                f"{len(self.images)} training images are too few to hold out labeled ones for "
                "tuning. Add images, or give --lr."
            )
        return False

    def validate_recipes(self, recipes: Sequence[Recipe]) -> None:
        """Raise `InputError` if one of `recipes` cannot train on this data, backbone and budget."""
        for recipe in recipes:
            self._validate_recipe(recipe)
        self.can_tune(recipes)

    def get_features(self, images: LabelledImages, pooled: bool) -> FeatureDataset:
        """Return the frozen backbone's features of `images`, computing them on first use."""
        key = id(images), pooled
        if key not in self._features:
            extractor = convert_to_extractor(copy.deepcopy(self.backbone), pooled)
            features = cache_features(
                extractor.to(self.settings.device),
                images,
                self.cache_directory,
                batch_size=self.settings.batch_size,
                workers=self.settings.workers,
                preprocessing=self.preprocessing,
            )
            self._features[key] = images, features
        return self._features[key][1]

    def train(
        self, recipe: Recipe, lr: float | None, indices: Sequence[int] | None = None
    ) -> tuple[nn.Module, list[float]]:
        """Train a new head, or a new model if fine-tuning, and return it with each step's loss.

        Args:
            recipe: What to train.
            lr: The head's peak learning rate, or None to call `recipe.fit_head`.
            indices: The training images to use. By default, all.
        """
        dataset = self._get_dataset(recipe, self.images, indices, augment=True)
        module = self._build_module(recipe)
        if lr is None:
            recipe.fit_head(module, dataset, self.settings)
            return module, []
        batch_size = self.settings.batch_size
        if self.is_few_shot and not self.settings.finetune:  # One step an epoch learns too little.
            batch_size = min(batch_size, math.ceil(len(self.images) / _FEW_SHOT_STEPS_PER_EPOCH))
        losses = fit(
            module,
            dataset,
            recipe.loss,
            self._build_optimizer(recipe, module, lr),
            epochs=self.settings.epochs,
            batch_size=batch_size,
            seed=self.settings.seed,
            workers=self._loader_workers,
            description=recipe.name if indices is None else f"{recipe.name}, trying lr {lr:g}",
            checkpoint_path=self._get_checkpoint_path(recipe, lr, indices),
        )
        return module, losses

    def predict(
        self,
        recipe: Recipe,
        module: nn.Module,
        images: LabelledImages,
        indices: Sequence[int] | None = None,
    ) -> Tensor:
        """Return the logits `[n, N]` of a result of `train` on `images`, or on those `indices`."""
        return predict(
            module,
            self._get_dataset(recipe, images, indices),
            batch_size=self.settings.batch_size,
            workers=self._loader_workers,
            description="Scoring",
        )

    def run_trial(self, recipe: Recipe, lr: float | None) -> Tensor:
        """Train on each of `folds`, and return the logits `[n, N]` of `held_out_indices`."""
        logits = [
            self.predict(recipe, self.train(recipe, lr, indices)[0], self.images, held_out)
            for indices, held_out in self.folds
        ]
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def build_head(self, recipe: Recipe) -> nn.Module:
        """Return the untrained head of `build_model`."""
        return recipe.head_of(self.build_model(recipe))

    def build_model(self, recipe: Recipe) -> nn.Module:
        """Return a copy of the backbone with an untrained head of `recipe`."""
        return recipe.model(copy.deepcopy(self.backbone), self.task)

    def assemble_model(self, recipe: Recipe, module: nn.Module) -> nn.Module:
        """Return the model from images to logits for a result of `train`, in eval mode."""
        if self.settings.finetune:
            return module.cpu().eval()
        model = self.build_model(recipe)
        recipe.load_head(model, module.state_dict())
        return model.eval()

    def measure_cost(self, recipe: Recipe, lr: float) -> Cost:
        """Measure a training step of a new module on this rank's shard of one batch."""
        dataset = self._get_dataset(recipe, self.images, augment=True)
        module = self._build_module(recipe)
        optimizer = self._build_optimizer(recipe, module, lr)
        batch_size = min(self.settings.batch_size, len(self.images))
        shard = range(0, batch_size, distributed.get_world_size())
        inputs, targets = default_collate([dataset[index] for index in shard])
        return measure_cost(module, inputs, targets, recipe.loss, optimizer)

    def _validate_recipe(self, recipe: Recipe) -> None:
        if not (recipe.multi_label if self.task.multi_label else recipe.single_label):
            raise InputError(f"{recipe.name} does not support {self.task.label_type} data")
        if recipe.needs_finetuning and not self.settings.finetune:
            raise InputError(f"{recipe.name} cannot train on a frozen backbone: add --finetune")
        if recipe.lr is None and self.settings.finetune:
            raise InputError(f"{recipe.name} needs a frozen backbone: omit --finetune")
        try:
            self.build_model(recipe)
        except (TypeError, ValueError) as error:
            config = getattr(self.backbone, "pretrained_cfg", {})
            architecture = config.get("architecture", type(self.backbone).__name__)
            raise InputError(f"{recipe.name} on {architecture}: {error}") from error

    def _get_dataset(
        self,
        recipe: Recipe,
        images: LabelledImages,
        indices: Sequence[int] | None = None,
        augment: bool = False,
    ) -> Dataset[Any]:
        dataset: Dataset[Any]
        if not self.settings.finetune:
            dataset = self.get_features(images, recipe.pooled)
        else:
            dataset = images.dataset(
                self.preprocessing.augmented(mirror=self.settings.mirror)
                if augment
                else self.preprocessing
            )
        return dataset if indices is None else Subset(dataset, indices)

    def _build_module(self, recipe: Recipe) -> nn.Module:
        features = None if self.settings.finetune else self.get_features(self.images, recipe.pooled)
        # DDP broadcasts rank 0's weights; dropout and augmentation must differ between ranks.
        torch.manual_seed(self.settings.seed + distributed.get_rank())
        if not features:
            module = self.build_model(recipe)
        elif type(recipe).head is Recipe.head:  # Its head depends on the backbone.
            module = self.build_head(recipe)
        else:
            module = recipe.head(features.width, self.task)
        return module.to(self.settings.device)

    def _build_optimizer(self, recipe: Recipe, module: nn.Module, lr: float) -> Optimizer:
        head = recipe.head_of(module) if self.settings.finetune else module
        groups = recipe.param_groups(head, lr)
        head_parameters = set(head.parameters())
        if backbone_parameters := [p for p in module.parameters() if p not in head_parameters]:
            groups.append({"params": backbone_parameters, "lr": self.settings.backbone_lr})
        return recipe.optimizer(groups)

    def _get_checkpoint_path(
        self, recipe: Recipe, lr: float, indices: Sequence[int] | None
    ) -> Path | None:
        """Name the checkpoint by everything that decides the result, so a stale one is not read."""
        if self.checkpoint_directory is None:
            return None
        settings = replace(self.settings, lr=lr, workers=0, device=torch.device("cpu"))
        key = f"{self._input_digest} {settings} {recipe} {indices}"
        return self.checkpoint_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"

    @cached_property
    def _input_digest(self) -> str:
        return hash_model(self.backbone, self.preprocessing) + self.images.compute_digest()

    @property
    def _loader_workers(self) -> int:
        """0 on cached features: a spawned worker would get a full copy of the mapped array."""
        return self.settings.workers if self.settings.finetune else 0
