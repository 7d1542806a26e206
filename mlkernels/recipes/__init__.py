"""Data sets, training, metrics and saved classifiers, behind the commands and the examples.

    data = load_data("photos")
    classifier = train_classifier(data, Backbone("resnet18"), cache="features").classifier
    for prediction in classifier.tag(["a.jpg", "b.jpg"]):
        print(prediction.labels)

`cache_features`, `fit`, `predict` and `score` are the steps of training, for any `nn.Module`.
"""

from typing import TYPE_CHECKING

from mlkernels.utils.lazy_imports import export_lazily

if TYPE_CHECKING:
    from mlkernels.recipes.backbone import Backbone, preprocessing_for
    from mlkernels.recipes.data import (
        Data,
        FeatureDataset,
        LabelledImages,
        Task,
        cache_features,
        check_images,
        load_data,
        split,
    )
    from mlkernels.recipes.errors import InputError
    from mlkernels.recipes.evaluation import class_scores, fit_calibration, fit_thresholds, score
    from mlkernels.recipes.evaluation.audit import audit_labels
    from mlkernels.recipes.evaluation.evaluate import evaluate_classifier
    from mlkernels.recipes.evaluation.report import Evaluation
    from mlkernels.recipes.evaluation.suspects import Audit
    from mlkernels.recipes.heads import Recipe, get_head_names, get_recipe, register_recipe
    from mlkernels.recipes.images import Preprocessing, read_image
    from mlkernels.recipes.inference.classifier import Classifier, load_classifier
    from mlkernels.recipes.inference.loader import load_predictor
    from mlkernels.recipes.inference.predictor import Prediction
    from mlkernels.recipes.inference.saved_thresholds import save_thresholds
    from mlkernels.recipes.training import Settings, fit, predict
    from mlkernels.recipes.training.compare import compare
    from mlkernels.recipes.training.experiment import Experiment, Result
    from mlkernels.recipes.training.extend import extend_classifier
    from mlkernels.recipes.training.pipeline import TrainingResult
    from mlkernels.recipes.training.report import Report
    from mlkernels.recipes.training.train import train_classifier

__all__ = [
    "Audit",
    "Backbone",
    "Classifier",
    "Data",
    "Evaluation",
    "Experiment",
    "FeatureDataset",
    "InputError",
    "LabelledImages",
    "Prediction",
    "Preprocessing",
    "Recipe",
    "Report",
    "Result",
    "Settings",
    "Task",
    "TrainingResult",
    "audit_labels",
    "cache_features",
    "check_images",
    "class_scores",
    "compare",
    "evaluate_classifier",
    "extend_classifier",
    "fit",
    "fit_calibration",
    "fit_thresholds",
    "get_head_names",
    "get_recipe",
    "load_classifier",
    "load_data",
    "load_predictor",
    "predict",
    "preprocessing_for",
    "read_image",
    "register_recipe",
    "save_thresholds",
    "score",
    "split",
    "train_classifier",
]

export_lazily(__name__)
