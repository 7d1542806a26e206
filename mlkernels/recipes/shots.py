"""Accuracy on long-tailed data, grouped by the classes' training frequency."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlkernels.recipes.evaluation import class_scores
from mlkernels.utils.validation import check_range, check_shapes
from mlkernels.viz.frequency import FEW_SHOT, MANY_SHOT


def shot_accuracy(
    logits: Tensor, targets: Tensor, class_counts: Sequence[int] | Tensor
) -> dict[str, float]:
    """Compute the mean recall, in percent, of the many-, medium- and few-shot classes.

    Args:
        logits: `[B, N]`.
        targets: Class indices `[B]`. Classes that do not occur in it are excluded.
        class_counts: The number of training samples of each class, `[N]`.

    Returns:
        `many-shot` (over 100 training samples), `medium-shot` (20 to 100) and `few-shot` (under
        20). A group with no class is NaN.
    """
    counts = torch.as_tensor(class_counts, device=logits.device)
    check_shapes(
        "shot_accuracy", logits=(logits, "B N"), targets=(targets, "B"), class_counts=(counts, "N")
    )
    check_range("targets (class indices)", targets, 0, len(counts) - 1)
    is_many, is_few = counts > MANY_SHOT, counts < FEW_SHOT
    masks = {"many-shot": is_many, "medium-shot": ~(is_many | is_few), "few-shot": is_few}
    scores = class_scores(logits, targets)
    return {name: scores[mask].nanmean().item() for name, mask in masks.items()}
