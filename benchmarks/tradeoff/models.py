"""The models of one backbone: untrained for timing, or trained and scored."""

import math
import time
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy.results import BACKBONES
from benchmarks.harness.results import FLOAT32, INT8, NO_LABELS, Point
from benchmarks.tradeoff.grid import BLEND, OPEN_VOCABULARY, TimmDecoder, get_recipes
from mlkernels import replace_head
from mlkernels.heads.blend import BlendedHead
from mlkernels.recipes import Backbone, Classifier, Data, InputError, Settings, predict, score
from mlkernels.recipes.inference.loader import load_predictor
from mlkernels.recipes.inference.quantization import export_quantized
from mlkernels.recipes.training.pipeline import run_pipeline
from mlkernels.recipes.training.train import select_recipes
from mlkernels.recipes.training.trainer import Trainer


class BackboneModels:
    """Every head on one frozen backbone, with the budget of `train`.

    The blend is the result of `train`. The other heads reuse the learning rates that it finds.

    Args:
        label: A key of `BACKBONES`.
        train: The training images.
        val: The images to score on, or None if no model is trained.
        directory: Receives the cached features and the ONNX files.
        device: The device to train on.
    """

    def __init__(self, label, train, val, directory, device):
        self.label, self.val, self.directory = label, val, Path(directory)
        name = BACKBONES[label]
        backbone = Backbone(name, pretrained=val is not None or "/" in name)
        self.trainer = Trainer.from_backbone(
            backbone, train, Settings(device=device, max_folds=1), directory, val_images=val
        )
        self.blend_recipes = select_recipes(backbone, self.trainer)
        self.decoder = next((r for r in self.blend_recipes if r.name == "ml-decoder"), None)
        if self.decoder is None:
            raise InputError(f"{len(train)} training images are too few to compare heads")
        self.recipes = get_recipes(self.trainer.task, self.decoder)
        for recipe in self.blend_recipes:
            if recipe.name == "open-vocabulary":
                self.recipes |= {NO_LABELS: recipe, OPEN_VOCABULARY: recipe}
        self.heads = [*self.recipes, BLEND]
        self.metric = None  # The name of the accuracy, once a model is scored.

    def build_untrained(self, head):
        """Return the `Classifier` of `head`, and its `Point`. A blend has all of its candidates."""
        recipes = self.blend_recipes if head == BLEND else [self.recipes[head]]
        module = reduce(BlendedHead, map(self.trainer.build_head, recipes))
        return self._attach_head(module), Point(self.label, head, FLOAT32)

    def train(self, head):
        """Return the trained `Classifier` of `head`, and its `Point` with the accuracy."""
        trainer, point = self.trainer, Point(self.label, head, FLOAT32)
        val_features, _ = (trainer.get_features(x, False) for x in (self.val, trainer.images))
        if head == BLEND:
            (result, point.training_seconds), recipes = self._blend, self.blend_recipes
            module = result.classifier.model.get_classifier()
        elif head == NO_LABELS:
            module, recipes = trainer.build_head(self.recipes[head]), []
        else:
            recipes = [self.recipes[head]]
            lr, start = self._get_lr(recipes[0]), time.process_time()
            module, _ = trainer.train(recipes[0], lr)
            point.training_seconds = time.process_time() - start
        costs = (trainer.measure_cost(recipe, recipe.lr) for recipe in recipes if recipe.lr)
        point.training_bytes = max((int(1e6 * cost.memory_mb) for cost in costs), default=None)
        point.accuracy = self._score(predict(module.to(trainer.settings.device), val_features))
        return self._attach_head(module), point

    def quantize(self, classifier, point):
        """Return the int8 `Predictor` of `classifier` and its `Point`, scored if `point` is."""
        path = self.directory / "model.int8.onnx"
        # The training images calibrate the convolutions. The export's own check needs only a few.
        data = Data(self.trainer.images, self.trainer.images.subset([0, 1]))
        export_quantized(classifier, path, data, max_loss=math.inf, overwrite=True)
        predictor = load_predictor(path)
        point = replace(point, precision=INT8, file_bytes=path.stat().st_size)
        if point.accuracy is not None:
            rows = np.concatenate([b for _, b in predictor.iter_probabilities(self.val.paths)])
            point.accuracy = self._score(torch.from_numpy(rows).double().logit(1e-12))
        return predictor, point

    @cached_property
    def learning_rates(self):
        """By recipe name, as searched on held-out training images."""
        return self._blend[0].classifier.training_summary["learning_rates"]

    @cached_property
    def _blend(self):
        start = time.process_time()
        return run_pipeline(self.trainer, self.blend_recipes), time.process_time() - start

    def _get_lr(self, recipe):
        if isinstance(recipe, type(self.decoder) | TimmDecoder):  # Scaled as 1 / embed_dim.
            return self.learning_rates["ml-decoder"] * self.decoder.embed_dim / recipe.embed_dim
        return recipe.lr and self.learning_rates.get(recipe.name, recipe.lr)

    def _score(self, logits):
        self.metric, accuracy = next(iter(score(logits, self.val.labels).items()))
        return accuracy

    def _attach_head(self, module):
        """The models share the backbone's parameters."""
        trainer = self.trainer
        model = deepcopy(trainer.backbone, {id(p): p for p in trainer.backbone.parameters()})
        model = replace_head(model, head=lambda _: module).to(trainer.settings.device)
        return Classifier(model.eval(), trainer.task, trainer.preprocessing)
