"""Training recipes on one data set and one backbone."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, Subset, default_collate

from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import convert_to_extractor, preprocessing_for
from mlkernels.recipes.data import FeatureDataset, LabelledImages, Task, cache_features, split
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation import score
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.training.cost import Cost, measure_cost
from mlkernels.recipes.training.loop import fit, predict
from mlkernels.recipes.training.search import search_lr, select_stable_lr
from mlkernels.recipes.training.settings import Settings

_HELD_OUT_FRACTION = 0.2
_MAX_HELD_OUT_IMAGES = 10_000  # Their logits are dense.


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a learning-rate search.

    Attributes:
        lr: The best learning rate.
        scores: The held-out score of each learning rate tried.
        logits: The held-out logits `[n, N]` at `lr`.
    """

    lr: float
    scores: dict[float, float]
    logits: Tensor


class Trainer:
    """Trains a recipe's head on cached features or, with `settings.finetune`, its whole model.

    Args:
        backbone: A timm model. It is copied, never changed.
        images: The training set.
        settings: The training budget.
        cache_directory: Where the frozen backbone's features are stored.
        checkpoint_directory: If given, each training run is checkpointed there, and an identical
            later run resumes from its checkpoint.
        preprocessing: By default, that of `backbone`.
    """

    def __init__(
        self,
        backbone: nn.Module,
        images: LabelledImages,
        settings: Settings,
        cache_directory: Path | str,
        checkpoint_directory: Path | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.backbone, self.images, self.settings = backbone, images, settings
        self.cache_directory, self.checkpoint_directory = cache_directory, checkpoint_directory
        self.task = Task(images.class_names, images.class_counts(), images.multi_label)
        self.preprocessing = preprocessing or preprocessing_for(backbone)
        # By (id(images), pooled). The value keeps the images alive, so that the id stays unique.
        self._features: dict[tuple[int, bool], tuple[LabelledImages, FeatureDataset]] = {}

    @cached_property
    def split_indices(self) -> tuple[list[int], list[int]]:
        """Indices into the training set: those that trials train on, and the held-out ones."""
        fraction = min(_HELD_OUT_FRACTION, _MAX_HELD_OUT_IMAGES / len(self.images))
        indices, held_out = split(self.images, fraction, self.settings.seed)
        if not held_out or not any(self.images.subset(held_out).class_counts()):
            raise InputError(
                f"{len(self.images)} training images are too few to hold out labeled ones for "
                "tuning. Add images or, with `mlkernels compare`, give --lr."
            )
        return indices, held_out

    @cached_property
    def held_out_targets(self) -> Tensor:
        """The targets of the held-out training images, `[n]` or `[n, N]`."""
        return self.images.subset(self.split_indices[1]).targets

    def validate_recipe(self, recipe: Recipe) -> None:
        """Raise `InputError` if `recipe` cannot train on these labels, backbone and settings."""
        if not (recipe.multi_label if self.task.multi_label else recipe.single_label):
            raise InputError(f"{recipe.name} does not support {self.task.label_type} data")
        if recipe.needs_finetuning and not self.settings.finetune:
            raise InputError(f"{recipe.name} cannot train on a frozen backbone: add --finetune")
        try:
            self.build_model(recipe)
        except (TypeError, ValueError) as error:
            architecture = getattr(self.backbone, "pretrained_cfg", {}).get("architecture")
            raise InputError(f"{recipe.name} on {architecture}: {error}") from error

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
        self, recipe: Recipe, lr: float, *, hold_out: bool = False
    ) -> tuple[nn.Module, list[float]]:
        """Train a new head, or a new model if fine-tuning, and return it with each step's loss.

        Args:
            recipe: What to train.
            lr: The head's peak learning rate.
            hold_out: Exclude the held-out images.
        """
        indices = self.split_indices[0] if hold_out else None
        dataset = self._get_dataset(recipe, self.images, indices, augment=True)
        module, optimizer = self._build_module_and_optimizer(recipe, lr)
        losses = fit(
            module,
            dataset,
            recipe.loss,
            optimizer,
            epochs=self.settings.epochs,
            batch_size=self.settings.batch_size,
            seed=self.settings.seed,
            workers=self._loader_workers,
            description=f"{recipe.name}, trying lr {lr:g}" if hold_out else recipe.name,
            checkpoint_path=self._get_checkpoint_path(recipe, lr, hold_out),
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

    def run_trial(self, recipe: Recipe, lr: float) -> Tensor:
        """Train without the held-out images, and return the logits `[n, N]` on them."""
        module, _ = self.train(recipe, lr, hold_out=True)
        return self.predict(recipe, module, self.images, self.split_indices[1])

    def search(
        self, recipe: Recipe, compute_score: Callable[[Tensor], float] | None = None
    ) -> SearchResult:
        """Search the learning rate that maximizes `compute_score(held_out_logits)`.

        The default score is the metric that `recipe.tuned_for` names.
        """
        logits: dict[float, Tensor] = {}

        def score_lr(lr: float) -> float:
            logits[lr] = self.run_trial(recipe, lr)
            if compute_score:
                return compute_score(logits[lr])
            metrics = score(logits[lr], self.held_out_targets)
            return metrics[recipe.tuned_for or next(iter(metrics))]

        scores = search_lr(score_lr, recipe.lr)
        lr = select_stable_lr(scores)
        return SearchResult(lr, scores, logits[lr])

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
        module, optimizer = self._build_module_and_optimizer(recipe, lr)
        batch_size = min(self.settings.batch_size, len(self.images))
        shard = range(0, batch_size, distributed.get_world_size())
        inputs, targets = default_collate([dataset[index] for index in shard])
        return measure_cost(module, inputs, targets, recipe.loss, optimizer)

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
                self.preprocessing.augmented() if augment else self.preprocessing
            )
        return dataset if indices is None else Subset(dataset, indices)

    def _build_module_and_optimizer(self, recipe: Recipe, lr: float) -> tuple[nn.Module, Optimizer]:
        # DDP broadcasts rank 0's weights; dropout and augmentation must differ between ranks.
        torch.manual_seed(self.settings.seed + distributed.get_rank())
        if self.settings.finetune:
            module = self.build_model(recipe)
            head = recipe.head_of(module)
        else:
            in_features = self.get_features(self.images, recipe.pooled).width
            module = head = recipe.head(in_features, self.task)
        module.to(self.settings.device)
        groups = recipe.param_groups(head, lr)
        head_parameters = set(head.parameters())
        if backbone_parameters := [p for p in module.parameters() if p not in head_parameters]:
            groups.append({"params": backbone_parameters, "lr": self.settings.backbone_lr})
        return module, recipe.optimizer(groups)

    def _get_checkpoint_path(self, recipe: Recipe, lr: float, hold_out: bool) -> Path | None:
        """Name the checkpoint by everything that decides the result, so a stale one is not read."""
        if self.checkpoint_directory is None:
            return None
        settings = replace(self.settings, lr=lr, workers=0, device=torch.device("cpu"))
        key = f"{self._input_digest} {settings} {recipe} {hold_out}"
        return self.checkpoint_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt"

    @cached_property
    def _input_digest(self) -> str:
        return distributed.run_on_rank_zero(self._compute_input_digest)

    def _compute_input_digest(self) -> str:
        digest = hashlib.sha256(f"{self.backbone} {self.preprocessing}".encode())
        for tensor in self.backbone.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
        digest.update(self.images.compute_digest().encode())
        return digest.hexdigest()

    @property
    def _loader_workers(self) -> int:
        """0 on cached features: a spawned worker would get a full copy of the mapped array."""
        return self.settings.workers if self.settings.finetune else 0
