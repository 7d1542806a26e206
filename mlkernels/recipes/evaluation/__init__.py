"""Classification metrics, and decision thresholds for multi-label models."""

from mlkernels.recipes.evaluation.metrics import class_scores, compute_micro_f1, score
from mlkernels.recipes.evaluation.thresholds import fit_thresholds

__all__ = ["class_scores", "compute_micro_f1", "fit_thresholds", "score"]
