"""Metrics, calibration and decision thresholds, computed in blocks of classes.

The modules behind the commands `evaluate` and `audit` build on training and inference, which import
this package, so they are not imported here.
"""

from mlkernels.recipes.evaluation.calibration import Calibration, fit_calibration
from mlkernels.recipes.evaluation.logit_file import LogitFile
from mlkernels.recipes.evaluation.metrics import (
    BALANCED_ACCURACY,
    ClassMetrics,
    class_scores,
    compute_calibration_error,
    compute_class_metrics,
    score,
)
from mlkernels.recipes.evaluation.thresholds import (
    PrecisionThresholds,
    fit_precision_thresholds,
    fit_thresholds,
)

__all__ = [
    "BALANCED_ACCURACY",
    "Calibration",
    "ClassMetrics",
    "LogitFile",
    "PrecisionThresholds",
    "class_scores",
    "compute_calibration_error",
    "compute_class_metrics",
    "fit_calibration",
    "fit_precision_thresholds",
    "fit_thresholds",
    "score",
]
