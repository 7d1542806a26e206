"""The one pipeline behind `train`, `compare` and `--from`.

It searches learning rates, rejects diverged heads, blends and calibrates the others, fits
thresholds, and retrains on all images. The user's validation set is only scored.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from typing import Any

from torch import Tensor, nn

from mlkernels import replace_head
from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.recipes.data import LabelledImages, Labels
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.evaluation import (
    BALANCED_ACCURACY,
    ClassMetrics,
    LogitFile,
    compute_class_metrics,
    fit_thresholds,
    score,
)
from mlkernels.recipes.heads import Recipe
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.training.blend import Blend, fit_blend, is_significantly_better
from mlkernels.recipes.training.group import GroupRecipe, split_heads, split_logits
from mlkernels.recipes.training.output_layers import supports_rescaling
from mlkernels.recipes.training.search import search_lr, select_lr, select_stable_lr
from mlkernels.recipes.training.trainer import MAX_LOGIT_COUNT, Trainer

logger = logging.getLogger(__name__)

MODEL_COLUMN = "model"
"""The key of the returned model in `TrainingResult.metrics`, beside the heads' names."""


class DivergenceError(InputError):
    """Training gave weights or logits that are not finite."""


@dataclass(frozen=True)
class PipelineOptions:
    """What differs between the callers of the pipeline.

    Attributes:
        search: Whether to search the learning rates that the settings do not give.
        compute_score: Maps held-out (logits, labels) to the score that the search maximizes. By
            default, the metric that `Recipe.tuned_for` names.
        log_prior: The centered log class frequencies `[N]`, to fit logit adjustment.
        force_adjustment: Adjust logits even if held-out images do not show that it helps.
        calibrate: Whether to calibrate the logits.
        keep_val_logits: Keep the validation logits in memory however many there are.
    """

    search: bool = True
    compute_score: Callable[[Tensor, Any], float] | None = None
    log_prior: Tensor | None = None
    force_adjustment: bool = False
    calibrate: bool = True
    keep_val_logits: bool = False


@dataclass(frozen=True)
class Tuning:
    """Everything that is fitted on held-out training images.

    Attributes:
        lrs: Each head's learning rate.
        lr_scores: Each searched head's held-out score for every learning rate tried.
        logits: Each head's logits on `Trainer.held_out_indices`; empty if none was held out.
        labels: The labels of those images.
        blends: For each head and for `model`, the function from the heads' logits to its own.
        thresholds: For each of `blends`, the probability thresholds `[N]` of multi-label data.
    """

    lrs: dict[str, float | None]
    lr_scores: dict[str, dict[float, float]]
    logits: dict[str, Tensor]
    labels: Labels
    blends: dict[str, Blend]
    thresholds: dict[str, list[float]]


@dataclass(frozen=True)
class TrainingResult:
    """What `train_classifier` and `extend_classifier` return.

    Attributes:
        classifier: The trained model.
        metrics: The metrics of each head alone, and of `classifier` under the key `model`. They
            are of the user's validation set or, without one, of the held-out images used in tuning.
        val_logits: Each head's unadjusted logits `[n, N]` on the user's validation set, if there
            is one and it has at most 2**25 logits.
        blends: The function from the heads' logits to those behind each entry of `metrics`.
        class_metrics: The results of `classifier` for each class on the same images, worst first.
        losses: The loss of each step of the final run, by head.
        lr_scores: The held-out score of each learning rate tried, by head.
    """

    classifier: Classifier
    metrics: dict[str, dict[str, float]]
    val_logits: dict[str, Tensor] = field(default_factory=dict)
    blends: dict[str, Blend] = field(default_factory=dict)
    class_metrics: list[ClassMetrics] = field(default_factory=list)
    losses: dict[str, list[float]] = field(default_factory=dict)
    lr_scores: dict[str, dict[float, float]] = field(default_factory=dict)


def run_pipeline(
    trainer: Trainer, recipes: Sequence[Recipe], options: PipelineOptions | None = None
) -> TrainingResult:
    """Tune `recipes` on held-out images, retrain them on all images, and return their blend."""
    options = options or PipelineOptions()
    tuning = tune(trainer, recipes, options)
    blend, val_images = tuning.blends[MODEL_COLUMN], trainer.val_images
    # A head outside the blend is retrained only to be scored beside it.
    recipes = [r for r in recipes if r.name in (tuning.blends if val_images else blend.weights)]
    modules, losses = [], {}
    for recipe in _group_recipes(trainer, recipes, tuning.lrs):
        module, losses[recipe.name] = trainer.train(recipe, tuning.lrs.get(recipe.name, recipe.lr))
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise DivergenceError(f"{recipe.name} diverged on all images. Give a lower --lr.")
        modules.append((recipe, module))

    val_logits: dict[str, Tensor] = {}
    if val_images:
        val_logits, get_logits = _predict_val_images(trainer, modules, val_images, options)
        labels, source = val_images.labels, f"{len(val_images):,} validation images"
    else:
        labels, get_logits = tuning.labels, lambda: [tuning.logits]
        source = f"{len(tuning.labels):,} held-out images that were used for tuning"
    metrics, class_metrics = {}, []
    for name in tuning.blends if val_images or tuning.logits else ():
        with LogitFile(trainer.task.num_classes) as logits:
            for block in get_logits():
                logits.append(tuning.blends[name].combine_logits(block))
            thresholds = tuning.thresholds.get(name)
            metrics[name] = score(logits, labels, thresholds)
            if name == MODEL_COLUMN:
                class_names = trainer.task.class_names
                class_metrics = compute_class_metrics(logits, labels, class_names, thresholds)

    summary = {
        "blend_weights": blend.weights,
        "logit_adjustment": blend.adjustment,
        "calibration": None if blend.calibration is None else asdict(blend.calibration),
        "learning_rates": tuning.lrs,
    }
    if metrics:
        finite = {
            key: value for key, value in metrics[MODEL_COLUMN].items() if not math.isnan(value)
        }
        summary |= {"metrics": finite, "metrics_source": source}
    classifier = Classifier(
        _assemble_model(trainer, modules, blend),
        trainer.task,
        trainer.preprocessing,
        tuning.thresholds.get(MODEL_COLUMN),
        {**trainer.metadata, "training": summary},
    )
    return TrainingResult(
        classifier, metrics, val_logits, tuning.blends, class_metrics, losses, tuning.lr_scores
    )


def tune(
    trainer: Trainer, recipes: Sequence[Recipe], options: PipelineOptions | None = None
) -> Tuning:
    """Fit learning rates, blend weights, calibration and thresholds on `trainer.folds`."""
    options, labels = options or PipelineOptions(), trainer.held_out_labels
    lrs = {recipe.name: recipe.lr and (trainer.settings.lr or recipe.lr) for recipe in recipes}
    if not trainer.can_tune(recipes):
        logger.warning("Too few images to hold any out: the scores are not calibrated")
        blends = {name: Blend({name: 1.0}) for name in lrs}
        blends[MODEL_COLUMN] = Blend(dict.fromkeys(lrs, 1 / len(lrs)))
        defaults = dict.fromkeys(blends, [DEFAULT_THRESHOLD] * trainer.task.num_classes)
        return Tuning(lrs, {}, {}, labels, blends, defaults if labels.ndim == 2 else {})

    logits, lr_scores = {}, {}
    for recipe in _group_recipes(trainer, recipes, lrs):
        name = recipe.name
        if options.search and recipe.lr and not (trainer.settings.lr or trainer.is_few_shot):
            lr_scores[name], logits[name] = _search_lr(trainer, recipe, recipe.lr, options)
            lrs[name] = select_stable_lr(lr_scores[name])
            logger.info("%s: learning rate %g", name, lrs[name])
        else:
            logits |= split_logits(recipe, trainer.run_trial(recipe, lrs.get(name, recipe.lr)))
    logits = _reject_diverged(logits, lrs)

    log_prior = options.log_prior
    if log_prior is not None and not options.force_adjustment:
        adjusted, plain = (fit_blend(logits, labels, p) for p in (log_prior, None))
        if not is_significantly_better(
            adjusted.combine_logits(logits), plain.combine_logits(logits), labels[:]
        ):
            log_prior = None
    blends = {name: fit_blend({name: values}, labels, log_prior) for name, values in logits.items()}
    if trainer.is_few_shot and log_prior is None:
        blends[MODEL_COLUMN] = Blend(dict.fromkeys(logits, 1 / len(logits)))
    else:
        blends[MODEL_COLUMN] = fit_blend(logits, labels, log_prior)
    fixed_names = {r.name for r in recipes if not supports_rescaling(trainer.build_head(r))}
    thresholds = {}
    for name, blend in blends.items():
        if options.calibrate and fixed_names.isdisjoint(blend.weights):
            blend = blends[name] = blend.calibrate(logits, labels)
        if labels.ndim == 2:
            thresholds[name] = fit_thresholds(blend.combine_logits(logits), labels).tolist()
    return Tuning(lrs, lr_scores, logits, labels, blends, thresholds)


def _search_lr(
    trainer: Trainer, recipe: Recipe, start: float, options: PipelineOptions
) -> tuple[dict[float, float], Tensor]:
    """Return the score of each learning rate, and the held-out logits of the selected one."""
    labels, scores, logits = trainer.held_out_labels, {}, {}

    def compute_score(values: Tensor) -> float:
        if not values.isfinite().all():
            return math.nan
        if options.compute_score:
            return options.compute_score(values, labels)
        if options.log_prior is None:
            metrics = score(values, labels)
            return metrics[recipe.tuned_for or next(iter(metrics))]
        blend = fit_blend({"": values}, labels, options.log_prior)
        return score(blend.combine_logits({"": values}), labels)[BALANCED_ACCURACY]

    def run_trial(lr: float) -> float:
        logits[lr] = trainer.run_trial(recipe, lr)
        scores[lr] = compute_score(logits[lr])
        # Only the best rate or the next lower one can be selected.
        for rate in logits.keys() - sorted(r for r in scores if r <= select_lr(scores))[-2:]:
            del logits[rate]
        return scores[lr]

    search_lr(run_trial, start)
    return scores, logits[select_stable_lr(scores)]


def _reject_diverged(
    logits: Mapping[str, Tensor], lrs: Mapping[str, float | None]
) -> dict[str, Tensor]:
    diverged = [name for name, values in logits.items() if not values.isfinite().all()]
    message = ", ".join(f"{name} diverged at lr={lrs[name]}" for name in diverged)
    if len(diverged) == len(logits):
        raise DivergenceError(f"{message}. Give a lower --lr.")
    if diverged:
        logger.warning("Excluded from the blend: %s", message)
    return {name: values for name, values in logits.items() if name not in diverged}


def _group_recipes(
    trainer: Trainer, recipes: Sequence[Recipe], lrs: Mapping[str, Any]
) -> Sequence[Recipe]:
    """Return one recipe for each training run: heads share a backbone that is fine-tuned."""
    if trainer.settings.finetune and len(recipes) > 1:
        return [GroupRecipe(tuple(recipes), tuple(lrs[recipe.name] for recipe in recipes))]
    return recipes


def _predict_val_images(
    trainer: Trainer,
    modules: Sequence[tuple[Recipe, nn.Module]],
    images: LabelledImages,
    options: PipelineOptions,
) -> tuple[dict[str, Tensor], Callable[[], Iterable[dict[str, Tensor]]]]:
    """Return the heads' logits if they fit in memory, and a function that yields them in blocks."""

    def predict_rows(indices: Sequence[int] | None) -> dict[str, Tensor]:
        logits: dict[str, Tensor] = {}
        for recipe, module in modules:
            logits |= split_logits(recipe, trainer.predict(recipe, module, images, indices))
        return logits

    max_rows = max(1, MAX_LOGIT_COUNT // trainer.task.num_classes)
    if options.keep_val_logits or len(images) <= max_rows:
        logits = predict_rows(None)
        return logits, lambda: [logits]
    return {}, lambda: map(predict_rows, batched(range(len(images)), math.ceil(max_rows / 8)))


def _assemble_model(
    trainer: Trainer, modules: Sequence[tuple[Recipe, nn.Module]], blend: Blend
) -> nn.Module:
    heads: dict[str, nn.Module] = {}
    for recipe, module in modules:
        model = trainer.assemble_model(recipe, module)
        heads |= split_heads(recipe, recipe.head_of(model))
    head = blend.build_head(heads, trainer.task.num_classes)
    return replace_head(model, head=lambda _: head).eval() if len(heads) > 1 else model
