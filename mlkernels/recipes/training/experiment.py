"""Training and scoring one head at a time, on equal terms."""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, FeatureDataset
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.cost import Cost
from mlkernels.recipes.training.pipeline import MODEL_COLUMN, PipelineOptions, run_pipeline
from mlkernels.recipes.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """One head, trained on the whole training set and scored on the validation set.

    Attributes:
        recipe: What was trained.
        classifier: The trained model.
        logits: Its calibrated validation logits `[n, N]`.
        metrics: The result of `score` on them.
        cost: The cost of a training step.
        losses: The loss of each step.
        lr: The head's learning rate; 0 for a head that has none.
        lr_scores: The held-out score of each learning rate tried; empty without a search.
        latency_ms: The time to predict one image with the backbone, which `compare` measures.
    """

    recipe: Recipe
    classifier: Classifier
    logits: Tensor
    metrics: dict[str, float]
    cost: Cost
    losses: list[float]
    lr: float
    lr_scores: dict[float, float]
    latency_ms: float = math.nan


class Experiment:
    """Runs recipes on one data set, one backbone and one budget.

    Args:
        data: From `load_data`.
        backbone: The timm model that every head is attached to.
        settings: The training budget.
        cache: The directory in which a frozen backbone's features are stored, once.
    """

    def __init__(
        self, data: Data, backbone: Backbone, settings: Settings, cache: Path | str
    ) -> None:
        self.data, self.backbone, self.settings = data, backbone, settings
        self.trainer = Trainer.from_backbone(
            backbone, data.train, settings, cache, val_images=data.val
        )
        self.task = self.trainer.task

    def run(self, recipe: Recipe) -> Result:
        """Tune, train and score `recipe` as `train_classifier` does, without logit adjustment."""
        self.trainer.validate_recipes([recipe])
        result = run_pipeline(self.trainer, [recipe], PipelineOptions(keep_val_logits=True))
        lr = result.classifier.training_summary["learning_rates"][recipe.name]
        return Result(
            recipe,
            result.classifier,
            result.blends[MODEL_COLUMN].combine_logits(result.val_logits),
            result.metrics[MODEL_COLUMN],
            self.trainer.measure_cost(recipe, lr or 0.0),
            result.losses[recipe.name],
            lr or 0.0,
            result.lr_scores.get(recipe.name, {}),
        )

    def features(self, pooled: bool = False) -> tuple[FeatureDataset, FeatureDataset]:
        """Return the frozen backbone's features of the training set and of the validation set.

        Args:
            pooled: Return the backbone's pooled features instead of its spatial ones.
        """
        get_features = self.trainer.get_features
        return get_features(self.data.train, pooled), get_features(self.data.val, pooled)
