"""Training and scoring one head at a time, on equal terms."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Data, FeatureDataset
from mlkernels.recipes.evaluation import fit_thresholds, score
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.cost import Cost
from mlkernels.recipes.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """One head, trained on the whole training set and scored on the validation set.

    Attributes:
        recipe: What was trained.
        classifier: The trained model.
        logits: Its validation logits `[n, N]`.
        metrics: The result of `score` on them.
        cost: The cost of a training step.
        losses: The loss of each step.
        lr: The head's learning rate.
        lr_scores: The held-out score of each learning rate tried; empty without a search.
    """

    recipe: Recipe
    classifier: Classifier
    logits: Tensor
    metrics: dict[str, float]
    cost: Cost
    losses: list[float]
    lr: float
    lr_scores: dict[float, float]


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
        torch.manual_seed(settings.seed)  # The same backbone on all ranks, even if not pretrained.
        self.trainer = Trainer(backbone.create(), data.train, settings, cache)
        self.task = self.trainer.task

    def run(self, recipe: Recipe) -> Result:
        """Search the learning rate of `recipe` unless the settings give one, train, and score."""
        trainer, lr, lr_scores, thresholds = self.trainer, self.settings.lr, {}, None
        if lr is None:
            search = trainer.search(recipe)
            lr, lr_scores = search.lr, search.scores
            if self.task.multi_label and search.logits.isfinite().all():
                thresholds = fit_thresholds(search.logits, trainer.held_out_targets).tolist()
        module, losses = trainer.train(recipe, lr)
        logits = trainer.predict(recipe, module, self.data.val)
        model = trainer.assemble_model(recipe, module)
        classifier = Classifier(model, self.task, trainer.preprocessing, thresholds)
        metrics = score(logits, self.data.val.targets)
        cost = trainer.measure_cost(recipe, lr)
        return Result(recipe, classifier, logits, metrics, cost, losses, lr, lr_scores)

    def features(self, pooled: bool = False) -> tuple[FeatureDataset, FeatureDataset]:
        """Return the frozen backbone's features of the training set and of the validation set.

        Args:
            pooled: Return the backbone's pooled features instead of its spatial ones.
        """
        get_features = self.trainer.get_features
        return get_features(self.data.train, pooled), get_features(self.data.val, pooled)
