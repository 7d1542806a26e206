"""Loading a classification data set."""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import SupportsIndex

import numpy as np
import torch

from mlkernels.recipes import distributed
from mlkernels.recipes.data.annotations import Annotations, ReadOptions
from mlkernels.recipes.data.arguments import get_data_keywords
from mlkernels.recipes.data.duplicates import find_duplicate_groups
from mlkernels.recipes.data.holdout import split_groups
from mlkernels.recipes.data.labels import LabelledImages, PathList, Task
from mlkernels.recipes.data.sources import open_process_exit_stack, read_splits
from mlkernels.recipes.data.sparse_labels import SparseLabels
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images import ImageReadError, read_image
from mlkernels.recipes.progress import track_progress

logger = logging.getLogger(__name__)

_DECODE_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class Data:
    """Training and validation images, with the same classes.

    Attributes:
        train: The training images.
        val: The validation images.
        val_is_held_out: Whether `load_data` split `val` off, because the data had no such split.
        data_format: The format that was read.
        train_source: The file or directory of the training labels.
        val_source: That of the validation labels.
    """

    train: LabelledImages
    val: LabelledImages
    val_is_held_out: bool = False
    data_format: str = "custom"
    train_source: str = "memory"
    val_source: str = "memory"

    @property
    def task(self) -> Task:
        """The class names and training counts, and whether the data is multi-label."""
        return Task(self.train.class_names, self.train.class_counts(), self.train.multi_label)

    def summarize(self) -> str:
        """Return a few lines with the format, the classes, and each split's size and source."""
        task = self.task
        return "\n".join(
            [
                f"Format: {self.data_format}, {task.label_type}",
                f"Classes: {task.num_classes:,} ({format_list(list(map(repr, task.class_names)))})",
                f"Training: {_describe_split(self.train, self.train_source)}",
                f"Validation: {_describe_split(self.val, self.val_source)}",
            ]
        )


def load_data(
    path: Path | str,
    val: Path | str | None = None,
    *,
    images: Path | str | None = None,
    val_images: Path | str | None = None,
    seed: int = 0,
    data_format: str | None = None,
    image_column: str | None = None,
    label_columns: Sequence[str] | str | None = None,
    label_separator: str | None = None,
    multi_label: bool = False,
    min_class_count: int = 2,
    cleanup: ExitStack | None = None,
) -> Data:
    """Read the labels of a data set. No image is decoded; `check_images` does that.

    Args:
        path: A directory, a zip archive or an annotation file.
        val: The validation set. The default is the validation or test split of `path`, or else a
            held-out fifth of the training images.
        images: The directory of the images, if it is not near the annotations.
        val_images: The directory of the validation images. The default is `images`.
        seed: Selects the held-out images.
        data_format: "class-directories", "coco", "table", "sidecars", "voc" or "yolo". By default
            it is detected.
        image_column: The table column that names the images.
        label_columns: The table column of labels, or several 0/1 columns. `"first..last"` is a
            range of columns.
        label_separator: What separates labels: a character, "space", "tab", "newline" or "none".
        multi_label: Treat the data as multi-label even if every image has one label. Identical
            files in several class directories then become one image with several labels.
        min_class_count: The minimum number of classes of single-label data. Below 2, an empty
            held-out set is accepted too.
        cleanup: Owns the files extracted from zip and Parquet files. By default they are removed
            when the interpreter exits.

    Returns:
        The training and validation images.

    Raises:
        InputError: If the data is malformed, or its layout is ambiguous.
    """
    with open_process_exit_stack() as default_cleanup:
        options = ReadOptions(
            image_column=image_column,
            label_columns=[label_columns]
            if isinstance(label_columns, str)
            else label_columns or (),
            label_separator=label_separator,
            multi_label=multi_label,
            cleanup=cleanup or default_cleanup,
        )
        splits = read_splits(path, val, images, val_images, data_format, options)
    sources = [splits.train, *([splits.val] if splits.val else [])]
    data_format, train_source = splits.data_format, splits.train.description
    val_source = splits.val.description if splits.val else f"the training set, with seed {seed}"
    train, *explicit_val = _convert_annotations(sources, data_format, multi_label)
    del splits, sources

    if len(train.class_names) < min_class_count and not train.multi_label:
        raise InputError(
            f"Single-label training requires at least {min_class_count} classes; {train_source} "
            f"contains {train.class_names}"
        )
    _warn_about_case_variants(train.class_names)
    if explicit_val:
        val_set = explicit_val[0]
        if train.multi_label and data_format in ("table", "sidecars", "voc"):
            val_set = _drop_unseen_labels(val_set, train.class_names)
        try:
            val_set = val_set.with_classes(train.class_names)
        except InputError as error:
            raise InputError(f"{val_source} has {error}") from None
        _check_overlap(train, val_set, val_source)
    else:
        groups = find_duplicate_groups(train.paths.strings)
        _warn_about_conflicting_duplicates(train, groups)
        train_indices, val_indices = split_groups(train.labels, groups, seed=seed)
        train, val_set = train.subset(train_indices), train.subset(val_indices)

    counts = val_set.class_counts()
    if not any(counts) and min_class_count >= 2:
        raise InputError(f"{path} has too few distinct labeled images for a validation split")
    if absent := [name for name, count in zip(train.class_names, counts, strict=True) if not count]:
        logger.warning("Not scored, as they have no validation image: %s", format_list(absent))
    return Data(train, val_set, not explicit_val, data_format, train_source, val_source)


@contextmanager
def open_data(
    path: Path | str, arguments: argparse.Namespace, *, seed: int = 0, min_class_count: int = 2
) -> Iterator[Data]:
    """Load the data set of a command, and log its summary.

    Args:
        path: The command's DATA argument.
        arguments: Parsed arguments that include those of `add_data_arguments`.
        seed: As in `load_data`.
        min_class_count: As in `load_data`.

    Yields:
        The data. Files extracted from archives are removed when the block ends.
    """
    with ExitStack() as cleanup:
        keywords = get_data_keywords(arguments)
        data = load_data(
            path, seed=seed, min_class_count=min_class_count, cleanup=cleanup, **keywords
        )
        logger.info("%s", data.summarize())
        yield data


def check_images(data: Data) -> None:
    """Decode every image. Under torchrun, every rank must call this.

    Args:
        data: The data set.

    Raises:
        InputError: If any image cannot be decoded. The message lists them.
    """
    paths = data.train.paths.strings + data.val.paths.strings
    local_paths = [paths[index] for index in distributed.get_shard(len(paths))]
    with ThreadPoolExecutor() as pool:
        # In chunks, because `map` creates a future for every item at once.
        chunks = batched(local_paths, _DECODE_CHUNK_SIZE)
        results = (error for chunk in chunks for error in pool.map(_get_decode_error, chunk))
        local_errors = list(
            filter(None, track_progress(results, "Checking images", len(local_paths)))
        )
    if errors := [error for shard in distributed.all_gather(local_errors) for error in shard]:
        raise InputError("Cannot read these images:\n  " + format_list(errors, 20, "\n  "))


def _get_decode_error(path: str) -> str | None:
    try:
        read_image(path, min_size=(1, 1))  # It reads all of a JPEG's data, but faster.
    except ImageReadError as error:
        return str(error)
    return None


def _describe_split(images: LabelledImages, source: str) -> str:
    description = f"{len(images):,} images from {source}"
    return f"{description}, such as {images.paths[0]}" if len(images) else description


def _convert_annotations(
    sources: list[Annotations], data_format: str, multi_label: bool
) -> list[LabelledImages]:
    """Convert all splits to multi-label data, or all to single-label data."""
    splits = [
        LabelledImages(PathList(source.paths), source.to_sparse_labels(), source.class_names)
        for source in sources
    ]
    is_single_label = [
        (np.diff(split.sparse_labels.positives.indptr) == 1).all() for split in splits
    ]
    if data_format == "class-directories":
        if multi_label:
            return [_merge_duplicates(split) for split in splits]
        if not all(is_single_label):
            raise InputError(
                f"{sources[-1].description} is multi-label, but the training set is single-label; "
                "pass --multi-label"
            )
    if multi_label or sources[0].multi_label or not all(is_single_label):
        return splits
    return [
        LabelledImages(
            s.paths, torch.tensor(s.sparse_labels.positives.indices).long(), s.class_names
        )
        for s in splits
    ]


def _merge_duplicates(images: LabelledImages) -> LabelledImages:
    """Replace identical files by the first of them, with the union of their labels."""
    first, rows = np.unique(find_duplicate_groups(images.paths.strings), return_inverse=True)
    labels = images.sparse_labels
    shape = len(first), labels.num_classes
    merged = SparseLabels.from_pairs(
        rows[labels.positives.nonzero()[0]], labels.positives.indices, shape
    )
    return LabelledImages([images.paths.strings[i] for i in first], merged, images.class_names)


def _drop_unseen_labels(val: LabelledImages, class_names: Sequence[str]) -> LabelledImages:
    """Drop labels that occur only in `val`, as rare tags do in formats with no class list.

    If they are at least half of its labels, the two sets disagree, and `val` is returned as is.
    """
    labels, known = val.sparse_labels, set(class_names)
    is_known = np.array([name in known for name in val.class_names])[labels.positives.indices]
    if is_known.all() or is_known.mean() <= 0.5:
        return val
    unseen = [val.class_names[index] for index in np.unique(labels.positives.indices[~is_known])]
    logger.warning("Ignored, as only validation images have them: %s", format_list(unseen))
    pairs = labels.positives.nonzero()[0][is_known], labels.positives.indices[is_known]
    return LabelledImages(val.paths, SparseLabels.from_pairs(*pairs, labels.shape), val.class_names)


def _has_same_labels(labels: SparseLabels, first: SupportsIndex, second: SupportsIndex) -> bool:
    return torch.equal(labels[first], labels[second])


def _warn_about_conflicting_duplicates(images: LabelledImages, groups: np.ndarray) -> None:
    paths, labels = images.paths.strings, images.sparse_labels
    conflicts = [
        f"{paths[groups[index]]} = {paths[index]}"
        for index in np.flatnonzero(groups != np.arange(len(groups)))
        if not _has_same_labels(labels, groups[index], index)
    ]
    if conflicts:
        advice = "" if images.multi_label else " (--multi-label merges class directories)"
        logger.warning(
            "Identical images with different labels%s: %s", advice, format_list(conflicts)
        )


def _check_overlap(train: LabelledImages, val: LabelledImages, val_source: str) -> None:
    """Warn about images that are in both splits, and reject labels on the wrong split's files."""
    combined = train.concatenate(val)
    paths, labels = combined.paths.strings, combined.sparse_labels
    groups = find_duplicate_groups(paths)
    pairs = [(groups[i], i) for i in len(train) + np.flatnonzero(groups[len(train) :] < len(train))]
    shared = [(first, i) for first, i in pairs if os.path.samefile(paths[first], paths[i])]
    conflicts = [paths[i] for first, i in shared if not _has_same_labels(labels, first, i)]
    if conflicts:
        raise InputError(
            f"{val_source} gives other labels than the training set to the same files: "
            f"{format_list(conflicts)}. If the validation images are other files with these "
            "names, pass their directory as --val-images; otherwise correct the labels."
        )
    if pairs:
        logger.warning(
            "%d of %d validation images are also training images, which inflates the scores: %s",
            len(pairs),
            len(val),
            format_list([paths[index] for _, index in pairs]),
        )


def _warn_about_case_variants(class_names: Sequence[str]) -> None:
    counts = Counter(name.casefold() for name in class_names)
    if variants := sorted((n for n in class_names if counts[n.casefold()] > 1), key=str.casefold):
        logger.warning("Separate classes that differ only in case: %s", format_list(variants, 6))
