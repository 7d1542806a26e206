"""The training loop, the learning-rate search, and the pipeline behind `train` and `compare`."""

from mlkernels.recipes.training.loop import fit, predict, train_step
from mlkernels.recipes.training.search import search_lr, select_lr
from mlkernels.recipes.training.settings import Settings

__all__ = ["Settings", "fit", "predict", "search_lr", "select_lr", "train_step"]
