"""Stratified splits: one held-out set, or k folds."""

import numpy as np
import torch

from mlkernels.recipes.data.duplicates import find_duplicate_groups
from mlkernels.recipes.data.labels import LabelledImages
from mlkernels.recipes.data.sparse_labels import Labels, SparseLabels, to_sparse

SplitIndices = tuple[list[int], list[int]]

# Images return from the held-out set of multi-label data only if they are at most this part of it.
_MAX_RETURNED_FRACTION = 0.25


def split(images: LabelledImages | Labels, fraction: float = 0.2, seed: int = 0) -> SplitIndices:
    """Hold out about `fraction` of each class.

    Identical files stay in one split. An image with several labels is stratified by the rarest one
    that another image has too. Every class keeps a training image, except in multi-label data with
    so many rare tags that this would shrink the held-out set by more than a quarter.

    Args:
        images: The images. Given only their labels (`[n]` or `[n, num_classes]`), the split
            cannot detect identical files.
        fraction: The fraction to hold out, in (0, 1).
        seed: The seed of the random choice.

    Returns:
        The sorted training indices and the sorted held-out indices.
    """
    return split_groups(*_get_labels_and_groups(images), fraction, seed)


def split_folds(
    images: LabelledImages | Labels, fold_count: int = 3, seed: int = 0
) -> list[SplitIndices]:
    """Partition images into stratified folds, for out-of-fold predictions.

    Identical files stay in one fold. A class with one image is absent from the training indices of
    that image's fold.

    Args:
        images: As in `split`.
        fold_count: The number of folds, at least 2. There are fewer if there are fewer images.
        seed: The seed of the random choice.

    Returns:
        For each fold, the sorted training and held-out indices. Each image is held out once.
    """
    if fold_count < 2:
        raise ValueError(f"fold_count must be at least 2, got {fold_count}")
    labels, groups = _get_labels_and_groups(images)
    folds = _rank_groups(_to_matrix(labels), groups, seed) % fold_count
    return [_partition_indices(folds == fold) for fold in np.unique(folds)]


def split_groups(
    labels: Labels, groups: np.ndarray, fraction: float = 0.2, seed: int = 0
) -> SplitIndices:
    """Compute `split`, given the result `groups` of `find_duplicate_groups`."""
    if not 0 < fraction < 1:
        raise ValueError(f"fraction must be in (0, 1), got {fraction}")
    matrix = _to_matrix(labels)
    ranks = _rank_groups(matrix, groups, seed)
    # Systematic sampling across the strata, so that small classes add up to their fraction.
    is_held_out = np.floor((ranks + 1) * fraction + 0.5) > np.floor(ranks * fraction + 0.5)

    rows, classes = matrix.positives.nonzero()
    is_untrained = ~np.isin(classes, classes[~is_held_out[rows]])
    first_positions = np.unique(classes[is_untrained], return_index=True)[1]
    is_returned = np.isin(groups, groups[rows[is_untrained][first_positions]])
    if labels.ndim == 1 or is_returned.sum() <= _MAX_RETURNED_FRACTION * is_held_out.sum():
        is_held_out &= ~is_returned
    return _partition_indices(is_held_out)


def _get_labels_and_groups(images: LabelledImages | Labels) -> tuple[Labels, np.ndarray]:
    if isinstance(images, LabelledImages):
        return images.labels, find_duplicate_groups(images.paths.strings)
    return images, np.arange(len(images))


def _to_matrix(labels: Labels) -> SparseLabels:
    if isinstance(labels, SparseLabels):
        return labels
    return to_sparse(labels, int(labels.max()) + 1 if labels.numel() else 0)


def _partition_indices(is_held_out: np.ndarray) -> SplitIndices:
    return np.flatnonzero(~is_held_out).tolist(), np.flatnonzero(is_held_out).tolist()


def _rank_groups(labels: SparseLabels, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return the rank of each image's group in an order by stratum, random within a stratum."""
    rows, classes = labels.positives.nonzero()
    counts = np.bincount(classes, minlength=labels.num_classes)
    rarity_ranks = counts.argsort(stable=True).argsort()
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    strata = np.full(len(group_ids), labels.num_classes)
    is_shared = counts[classes] > 1
    np.minimum.at(strata, group_indices[rows[is_shared]], rarity_ranks[classes[is_shared]])
    shuffled = torch.randperm(len(strata), generator=torch.Generator().manual_seed(seed)).numpy()
    return shuffled[strata[shuffled].argsort(stable=True)].argsort()[group_indices]
