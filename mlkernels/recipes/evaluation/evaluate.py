"""Scoring a saved model on labeled images: `mlkernels evaluate`."""

import argparse
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch

from mlkernels.recipes.data import UNKNOWN, Data, LabelledImages, open_data
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.evaluation.logit_file import LogitFile
from mlkernels.recipes.evaluation.metrics import (
    compute_calibration_error,
    compute_class_metrics,
    pool_classes,
    score,
)
from mlkernels.recipes.evaluation.mistakes import find_mistakes
from mlkernels.recipes.evaluation.report import Evaluation
from mlkernels.recipes.evaluation.thresholds import (
    DEFAULT_CONFIDENCE,
    check_precision,
    fit_precision_thresholds,
)
from mlkernels.recipes.inference.classifier import Classifier
from mlkernels.recipes.inference.loader import load_predictor
from mlkernels.recipes.inference.predictor import DEFAULT_BATCH_SIZE, Predictor
from mlkernels.recipes.inference.torch_predictor import TorchPredictor
from mlkernels.recipes.progress import track_progress

logger = logging.getLogger(__name__)

_MAX_DETAILED_CLASSES = 100


def evaluate_classifier(
    model: Classifier | Predictor | Path | str,
    data: Data | LabelledImages,
    *,
    precision: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    batch_size: int = DEFAULT_BATCH_SIZE,
    workers: int | None = None,
) -> Evaluation:
    """Score a model, overall and by class. Classes are matched by name.

    The model's classes that `data` does not name are not scored in a multi-label model. Classes
    that the model lacks are skipped, in single-label data together with their images.

    Args:
        model: A classifier, or a model directory, `.onnx` file or Hub id.
        data: Labeled images, or the result of `load_data`. Of that, the validation split is scored
            if the files define one, and otherwise every image.
        precision: Fit thresholds that reach this precision, as `fit_precision_thresholds` does,
            and score those. The model is not changed; see `save_thresholds`.
        confidence: The confidence level of the bound on `precision`.
        batch_size: Images in one forward pass.
        workers: Threads that decode images.

    Returns:
        The results. Their `save` method writes `results.json` and `report.html`.

    Raises:
        InputError: No class matches, the label types differ, or an image is unreadable.
    """
    if isinstance(model, Classifier):
        model = TorchPredictor.from_classifier(model)
    predictor = model if isinstance(model, Predictor) else load_predictor(model)
    if precision is not None:
        check_precision(precision, confidence)
        if not predictor.multi_label:
            raise InputError(f"precision={precision} needs a multi-label model")
    get_display_path: Callable[[Path], str] = str
    if isinstance(data, Data):
        if data.val_is_held_out:
            logger.warning(
                "The data has no validation split, so every image is scored. Metrics and fitted "
                "thresholds hold for new images only if the model was not trained on these."
            )
        get_display_path = data.get_display_path
        data = data.train.concatenate(data.val) if data.val_is_held_out else data.val
    images, names = _match_classes(data, predictor), list(predictor.class_names)
    labels, thresholds, fit = images.labels, np.asarray(predictor.thresholds, np.float64), None

    with LogitFile(len(names)) as logits:
        batches = predictor.iter_probabilities(images.paths, batch_size=batch_size, workers=workers)
        for _, batch in track_progress(batches, "Scoring", math.ceil(len(images) / batch_size)):
            logits.append(_convert_to_logits(batch, predictor.multi_label))
        if precision is not None:
            fit = fit_precision_thresholds(
                logits, labels, precision, confidence=confidence, thresholds=thresholds.tolist()
            )
            thresholds = fit.thresholds.numpy()
        metrics = score(logits, labels, thresholds.tolist())
        classes = compute_class_metrics(logits, labels, names, thresholds.tolist())
        if predictor.multi_label:
            pooled = pool_classes(classes)
            metrics |= {"micro-precision": pooled.precision, "micro-recall": pooled.recall}
        metrics["calibration error"] = compute_calibration_error(logits, labels)
        detailed_names = [row.name for row in classes if row.support or row.false_positives]
        mistakes = find_mistakes(
            logits, labels, names, thresholds, detailed_names[:_MAX_DETAILED_CLASSES]
        )
    return Evaluation(
        metrics,
        classes,
        mistakes,
        images,
        skipped_classes=sorted(_get_labeled_classes(data) - set(names)),
        skipped_image_count=len(data) - len(images),
        precision_fit=fit,
        get_display_path=get_display_path,
        bit_depth=predictor.preprocessing.bit_depth,
    )


def open_evaluation_data(
    path: Path, arguments: argparse.Namespace, multi_label: bool
) -> AbstractContextManager[Data]:
    """Open a command's DATA, with the options of `add_data_arguments`, for a model's label type."""
    # Otherwise a table with one label a row would lose its rows without a label.
    options = vars(arguments) | {"multi_label": arguments.multi_label or multi_label}
    return open_data(path, argparse.Namespace(**options), min_class_count=1, hold_out=False)


def _match_classes(images: LabelledImages, predictor: Predictor) -> LabelledImages:
    """Return `images` with the model's classes and label type."""
    model_names = set(predictor.class_names)
    if not model_names & _get_labeled_classes(images):
        raise InputError(
            f"No image has a class of the model. The model has {format_list(predictor.class_names)}"
            f"; the data has {format_list(images.class_names)}"
        )
    labels = images.sparse_labels
    if not predictor.multi_label:
        label_counts = labels.positives.sum(1)
        if invalid := np.flatnonzero(label_counts != 1).tolist():
            raise InputError(
                f"The model is single-label, but {images.paths[int(invalid[0])]} has "
                f"{label_counts[invalid[0]]} labels; expected 1"
            )
    labels = labels.select_classes([name in model_names for name in images.class_names])
    names = [name for name in images.class_names if name in model_names]
    matched = LabelledImages(images.paths, labels, names).with_classes(
        predictor.class_names, UNKNOWN
    )
    if predictor.multi_label:
        return matched
    rows, class_indices = matched.sparse_labels.positives.nonzero()
    paths = [images.paths.strings[row] for row in rows]
    return LabelledImages(paths, torch.from_numpy(class_indices).long(), predictor.class_names)


def _get_labeled_classes(images: LabelledImages) -> set[str]:
    counts = zip(images.class_names, images.class_counts(), strict=True)
    return {name for name, count in counts if count}


def _convert_to_logits(probabilities: np.ndarray, multi_label: bool) -> torch.Tensor:
    """Invert the sigmoid or softmax. Saturated probabilities get the nearest finite logit."""
    limits = np.finfo(np.float32)
    values = torch.from_numpy(probabilities).clamp(float(limits.tiny), 1 - float(limits.epsneg))
    return values.logit() if multi_label else values.log()
