"""The training budget. These are the defaults of the commands and of `fit`."""

import math
import os
from dataclasses import dataclass, field

import torch

from mlkernels.recipes.distributed import get_default_device
from mlkernels.recipes.errors import InputError

MAX_DEFAULT_WORKERS = 8


def get_default_worker_count() -> int:
    """Return the number of threads or processes that decode images in parallel by default."""
    return min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)


@dataclass(frozen=True)
class Settings:
    """The training budget, which is the same for every head.

    Attributes:
        epochs: Passes over the training set.
        batch_size: Images in a step, summed over all processes.
        lr: The heads' learning rate. By default each head's is searched on held-out training data.
        finetune: Whether to train the backbone too.
        backbone_lr: The backbone's learning rate when `finetune` is set.
        seed: Seeds the initial weights, the batch order and the held-out split.
        workers: Processes that decode images.
        device: The device to train on. By default, an accelerator if there is one.
        mirror: Whether fine-tuning flips half of the images horizontally.
        bit_depth: The significant bits of 16-bit images. By default it is detected.
        max_folds: The most fifths of a small training set that are held out in turn for tuning.
    """

    epochs: int = 8
    batch_size: int = 32
    lr: float | None = None
    finetune: bool = False
    backbone_lr: float = 1e-4
    seed: int = 0
    workers: int = 0
    device: torch.device = field(default_factory=get_default_device)
    mirror: bool = False
    bit_depth: int | None = None
    max_folds: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", torch.device(self.device))
        for name in ("epochs", "batch_size", "lr", "backbone_lr", "max_folds"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive and finite, got {value}")
