"""Corrections: a table whose rows override single labels of a data set in any format."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from mlkernels.recipes.data.formats.table.files import AUDIT_COLUMNS, open_table
from mlkernels.recipes.data.labels import LabelledImages
from mlkernels.recipes.data.sparse_labels import NEGATIVE, POSITIVE, UNKNOWN, iter_class_blocks
from mlkernels.recipes.errors import InputError, format_list

logger = logging.getLogger(__name__)

_COLUMNS = AUDIT_COLUMNS[:3]
_LABELS = {"1": POSITIVE, "0": NEGATIVE, "-1": UNKNOWN}

_Corrections = dict[str, dict[str, int]]
"""Labels by absolute image path, then by class name."""


def apply_corrections(
    path: Path, splits: Sequence[LabelledImages], get_display_path: Callable[[str], str]
) -> list[LabelledImages]:
    """Return `splits` with the labels of a table in the layout that `mlkernels audit` writes.

    Args:
        path: A table with the columns `path`, `class` and `label`: 1, 0 or -1 (unknown). In
            single-label data, 1 moves the image to the class, and 0 or -1 for its class drops it.
        splits: Images with the same classes and label type.
        get_display_path: Maps an image's path to its name in the table.

    Raises:
        InputError: If the table is malformed, or names none of the images.
    """
    corrections, matched_paths, results = _read_corrections(path), set(), []
    index_by_name = {name: index for index, name in enumerate(splits[0].class_names)}
    changed_count = 0
    for images in splits:
        entries = []
        for row, image_path in enumerate(images.paths.strings):
            key = os.path.abspath(get_display_path(image_path))
            for name, label in corrections.get(key, {}).items():
                if name not in index_by_name:
                    raise InputError(
                        f"{path} gives {key} the class {name!r}; expected one of "
                        f"{format_list(images.class_names)}"
                    )
                entries.append((row, index_by_name[name], label))
                matched_paths.add(key)
        corrected, count = _correct_labels(images, np.array(entries, np.int64).reshape(-1, 3), path)
        results.append(corrected)
        changed_count += count
    if unmatched := [key for key in corrections if key not in matched_paths]:
        message = (
            f"{len(unmatched):,} images of {path} are not in the data: {format_list(unmatched)}"
        )
        if not matched_paths:
            raise InputError(f"{message}. Paths are relative to the working directory.")
        logger.warning("%s", message)
    logger.info("%s changes %d labels", path, changed_count)
    return results


def _read_corrections(path: Path) -> _Corrections:
    if not path.is_file():
        raise InputError(f"The corrections file {path} does not exist")
    table = open_table(path)
    if not set(_COLUMNS) <= set(table.columns):
        raise InputError(f"{path} must have the columns {_COLUMNS}, got {table.columns}")
    corrections: _Corrections = {}
    for line_number, cells in table.iter_rows():
        image_path, name, text = (str(cells[table.columns.index(c)]) for c in _COLUMNS)
        if text not in _LABELS:
            raise InputError(f"{path}, line {line_number}: label must be 1, 0 or -1, got {text!r}")
        labels = corrections.setdefault(os.path.abspath(image_path), {})
        if labels.setdefault(name, _LABELS[text]) != _LABELS[text]:
            raise InputError(f"{path}, line {line_number}: an earlier row has another label")
    return corrections


def _correct_labels(
    images: LabelledImages, entries: np.ndarray, path: Path
) -> tuple[LabelledImages, int]:
    """Apply `entries` of (row, class index, label), and return how many labels they change."""
    rows, class_indices, values = entries.T
    if images.multi_label:
        labels = images.sparse_labels.replace(rows, class_indices, values)
        blocks = iter_class_blocks(labels.select(np.unique(rows)))
        original = images.sparse_labels.select(np.unique(rows))
        changed_count = sum((block != original[:, c]).count_nonzero() for c, block in blocks)
        return LabelledImages(images.paths, labels, images.class_names), int(changed_count)
    original_targets, is_positive = images.targets.numpy(), values == POSITIVE
    if (repeated := np.flatnonzero(np.bincount(rows[is_positive]) > 1)).size:
        raise InputError(
            f"{path} gives {images.paths[int(repeated[0])]} several classes, but the data is "
            "single-label; remove a row, or pass --multi-label"
        )
    targets = original_targets.copy()
    targets[rows[~is_positive & (original_targets[rows] == class_indices)]] = UNKNOWN
    targets[rows[is_positive]] = class_indices[is_positive]
    kept_rows = np.flatnonzero(targets != UNKNOWN)
    paths = [images.paths.strings[row] for row in kept_rows]
    corrected = LabelledImages(paths, torch.from_numpy(targets[kept_rows]), images.class_names)
    return corrected, int(np.count_nonzero(targets != original_targets))
