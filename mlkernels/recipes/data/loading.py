"""Loading a classification data set."""

import argparse
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from mlkernels.recipes import distributed
from mlkernels.recipes.data.annotations import Annotations, ReadOptions
from mlkernels.recipes.data.arguments import get_data_keywords
from mlkernels.recipes.data.corrections import apply_corrections
from mlkernels.recipes.data.duplicates import find_duplicate_groups
from mlkernels.recipes.data.holdout import split_groups
from mlkernels.recipes.data.inventory import describe_unread, replace_origins
from mlkernels.recipes.data.labels import LabelledImages, PathList, Task
from mlkernels.recipes.data.sources import Splits, open_process_exit_stack, read_splits
from mlkernels.recipes.data.sparse_labels import NEGATIVE, UNKNOWN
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
        unread: The files, columns and splits that were not read.
        origins: For each temporary directory, the zip or Parquet file that was extracted to it.
    """

    train: LabelledImages
    val: LabelledImages
    val_is_held_out: bool = False
    data_format: str = "custom"
    train_source: str = "memory"
    val_source: str = "memory"
    unread: Sequence[str] = ()
    origins: Mapping[str, str] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        """The class names and training counts, and whether the data is multi-label."""
        return Task(self.train.class_names, self.train.class_counts(), self.train.multi_label)

    def get_display_path(self, path: Path | str) -> str:
        """Return a name for an image that outlives its extraction, as in `photos.zip/cat/1.jpg`."""
        return replace_origins(str(path), self.origins)

    def summarize(self) -> str:
        """Return a few lines with the format, the classes, each split, and what was not read."""
        task = self.task
        lines = [
            f"Format: {self.data_format}, {task.label_type}",
            f"Classes: {task.num_classes:,} ({format_list(list(map(repr, task.class_names)))})",
            f"Training: {_describe_split(self.train, self.train_source)}",
            f"Validation: {_describe_split(self.val, self.val_source)}",
            *([describe_unread(self.unread)] if self.unread else []),
        ]
        return replace_origins("\n".join(lines), self.origins)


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
    unknown_labels: Sequence[str] | str | None = None,
    negative_labels: Sequence[str] | str | None = None,
    sidecar_suffix: str | None = None,
    corrections: Sequence[Path | str] | Path | str | None = None,
    multi_label: bool = False,
    hold_out: bool = True,
    min_class_count: int = 2,
    require_val: bool = True,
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
        unknown_labels: The table values that mark a label as unknown. `""` is a blank cell.
        negative_labels: Those that mark a class as absent. In Open Images and LVIS, `""` makes
            the unverified classes negative.
        sidecar_suffix: The suffix of the sidecars. The default is `.txt` or `.caption`.
        corrections: Tables with the columns `path`, `class` and `label`, as `audit_labels` writes
            them. Their rows override the labels that were read, and those of earlier tables.
        multi_label: Treat the data as multi-label even if every image has one label. Identical
            files in several class directories then become one image with several labels.
        hold_out: If false, the data is read for evaluation: no images are held out, so `val` may be
            empty, and the classes are those of both splits.
        min_class_count: The minimum number of classes of single-label data.
        require_val: If false, the held-out images may be none, as with one image a class.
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
            label_columns=_to_list(label_columns),
            label_separator=label_separator,
            unknown_labels=_to_list(unknown_labels),
            negative_labels=_to_list(negative_labels),
            sidecar_suffix=sidecar_suffix,
            multi_label=multi_label,
            cleanup=cleanup or default_cleanup,
        )
        splits = read_splits(path, val, images, val_images, data_format, options)
    train, val_set = _convert_splits(splits, multi_label, merge_classes=not hold_out)
    for table_path in _to_list(corrections):
        train, val_set = apply_corrections(
            Path(table_path), [train, val_set], partial(replace_origins, origins=options.origins)
        )
    train_source = splits.train.description
    val_source = splits.val.description if splits.val else f"the training set, with seed {seed}"
    _warn_about_similar_names(train.class_names)
    groups = _check_duplicates(train, val_set, val_source)
    if hold_out:
        _validate_training_labels(train, train_source, min_class_count)
        if not splits.val:
            train, val_set = map(train.subset, split_groups(train.labels, groups, seed=seed))
        counts = dict(zip(train.class_names, val_set.class_counts(), strict=True))
        if not any(counts.values()) and require_val:
            raise InputError(f"{path} has too few distinct labeled images for a validation split")
        absent = [name for name, count in counts.items() if not count]
        if absent and (require_val or splits.val):
            logger.warning("Not scored, as they have no validation image: %s", format_list(absent))
    sources = splits.data_format, train_source, val_source
    return Data(train, val_set, not splits.val, *sources, options.unread, options.origins)


@contextmanager
def open_data(path: Path | str, arguments: argparse.Namespace, **keywords: Any) -> Iterator[Data]:
    """Load the data set of a command, and log what was read.

    Args:
        path: The command's DATA argument.
        arguments: Parsed arguments that include those of `add_data_arguments`.
        **keywords: `seed`, `hold_out`, `min_class_count` and `require_val`, as in `load_data`.

    Yields:
        The data. Files extracted from archives are removed when the block ends.
    """
    with ExitStack() as cleanup:
        data = load_data(path, cleanup=cleanup, **get_data_keywords(arguments), **keywords)
        logger.info("%s", replace(data, unread=()).summarize())  # `load_data` has logged `unread`.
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


def _to_list(values: Sequence[object] | Path | str | None) -> list[str]:
    if isinstance(values, Path | str | int | float):
        return [str(values)]
    return list(map(str, values or ()))


def _describe_split(images: LabelledImages, source: str) -> str:
    if not len(images):
        return "no images"
    description = f"{len(images):,} images from {source}, such as {images.paths[0]}"
    if unknown_count := images.sparse_labels.count(UNKNOWN).sum():
        fraction = unknown_count / len(images) / len(images.class_names)
        description += f"; {unknown_count:,} labels ({fraction:.0%}) are unknown"
    return description


def _convert_splits(
    splits: Splits, multi_label: bool, merge_classes: bool
) -> tuple[LabelledImages, LabelledImages]:
    """Give both splits the same classes and label type. The second may be empty."""
    sources = splits.train, splits.val or Annotations("no split")
    train, val = (
        LabelledImages(PathList(source.paths), source.to_sparse_labels(), source.class_names)
        for source in sources
    )
    is_single_label = all(
        (labels.positives.sum(1) == 1).all() and not labels.has_unknown
        for labels in (train.sparse_labels, val.sparse_labels)
    )
    if not is_single_label and not multi_label and splits.data_format == "class-directories":
        raise InputError(
            f"{sources[1].description} is multi-label, but the training set is single-label; "
            "pass --multi-label"
        )
    if is_single_label and not multi_label and not splits.train.multi_label:
        train, val = train.to_single_label(), val.to_single_label()
    if merge_classes:
        class_names = list(dict.fromkeys([*train.class_names, *val.class_names]))
        train = train.with_classes(class_names, splits.train.missing_label)
    elif train.multi_label and not splits.train.has_class_list:
        val = _drop_unseen_classes(val, train.class_names)
    try:
        return train, val.with_classes(train.class_names, sources[1].missing_label)
    except InputError as error:
        raise InputError(f"{sources[1].description} has {error}") from None


def _drop_unseen_classes(val: LabelledImages, class_names: Sequence[str]) -> LabelledImages:
    """Drop classes that occur only in `val`, as rare tags do in formats with no class list.

    If they have at least half of its labels, the two sets disagree, and `val` is returned as is.
    """
    counts, known = dict(zip(val.class_names, val.class_counts(), strict=True)), set(class_names)
    unseen = [name for name, count in counts.items() if count and name not in known]
    if not unseen or 2 * sum(map(counts.__getitem__, unseen)) >= sum(counts.values()):
        return val
    logger.warning("Ignored, as only validation images have them: %s", format_list(unseen))
    labels = val.sparse_labels.select_classes([name in known for name in counts])
    return LabelledImages(val.paths, labels, [name for name in counts if name in known])


def _validate_training_labels(train: LabelledImages, source: str, min_class_count: int) -> None:
    if len(train.class_names) < min_class_count and not train.multi_label:
        raise InputError(
            f"Single-label training requires at least {min_class_count} classes; {source} "
            f"contains {train.class_names}"
        )
    if train.sparse_labels.has_unknown and not train.sparse_labels.count(NEGATIVE).any():
        raise InputError(
            f"{source} has only positive and unknown labels, so a model would predict every class. "
            "Add negative labels, or pass --negative-label '' if unlisted classes are absent."
        )


def _check_duplicates(train: LabelledImages, val: LabelledImages, val_source: str) -> np.ndarray:
    """Report identical files that conflict or leak, and return `find_duplicate_groups`."""
    images = train.concatenate(val)
    paths, positives = images.paths.strings, images.sparse_labels.positives
    groups = find_duplicate_groups(paths)
    conflicts = np.flatnonzero((positives != positives[groups]).sum(1))
    leaks = len(train) + np.flatnonzero(groups[len(train) :] < len(train))
    shared = (
        i for i in np.intersect1d(conflicts, leaks) if os.path.samefile(paths[groups[i]], paths[i])
    )
    if relabeled := [paths[index] for index in shared]:
        raise InputError(
            f"{val_source} gives other labels than the training set to the same files: "
            f"{format_list(relabeled)}. If the validation images are other files with these "
            "names, pass their directory as --val-images; otherwise correct the labels."
        )
    if pairs := format_list([f"{paths[groups[index]]} = {paths[index]}" for index in conflicts]):
        advice = "" if images.multi_label else " (--multi-label merges class directories)"
        logger.warning("Identical images with different labels%s: %s", advice, pairs)
    if names := format_list([paths[index] for index in leaks]):
        message = "%d of %d validation images are also training images, which inflates scores: %s"
        logger.warning(message, len(leaks), len(val), names)
    return groups


def _warn_about_similar_names(class_names: Sequence[str]) -> None:
    keys = {
        name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in class_names
    }
    counts = Counter(keys.values())
    if names := sorted((name for name in keys if counts[keys[name]] > 1), key=keys.__getitem__):
        logger.warning("Separate classes with nearly the same name: %s", format_list(names, 6))
