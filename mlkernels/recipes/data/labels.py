"""Labeled images, independent of the format that they were read from."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor

from mlkernels.recipes.data.hashing import hash_files
from mlkernels.recipes.data.sparse_labels import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Labels,
    SparseLabels,
    to_dense,
    to_sparse,
)
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images import ImageDataset, Transform


@dataclass(frozen=True)
class Task:
    """The properties of the labels that a head is built from.

    Attributes:
        class_names: The name of each class.
        class_counts: The number of training images of each class.
        multi_label: Whether an image can have any number of classes, instead of exactly one.
    """

    class_names: Sequence[str]
    class_counts: Sequence[int]
    multi_label: bool

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    def label_type(self) -> str:
        """Either "multi-label" or "single-label"."""
        return "multi-label" if self.multi_label else "single-label"


@dataclass(frozen=True, repr=False)
class PathList(Sequence[Path]):
    """A sequence of `Path` stored as strings, which take a fraction of the memory."""

    strings: list[str]

    @classmethod
    def from_paths(cls, paths: Iterable[Path | str]) -> "PathList":
        """Return `paths` as a `PathList`, without a copy if it is one."""
        return paths if isinstance(paths, PathList) else cls([os.fspath(path) for path in paths])

    def __len__(self) -> int:
        return len(self.strings)

    @overload
    def __getitem__(self, index: int) -> Path: ...

    @overload
    def __getitem__(self, index: slice) -> list[Path]: ...

    def __getitem__(self, index: int | slice) -> Path | list[Path]:
        if isinstance(index, slice):
            return [Path(string) for string in self.strings[index]]
        return Path(self.strings[index])

    def __repr__(self) -> str:
        return f"PathList({format_list(self.strings)})"


class LabelledImages:
    """Image files and their labels.

    Args:
        paths: The `n` image files.
        labels: Class indices `[n]` for single-label data. For multi-label data, `SparseLabels` or
            a tensor `[n, num_classes]` of 1, 0 and -1 (unknown), which is stored as `SparseLabels`.
        class_names: The name of each class.

    Attributes:
        labels: `labels[i]` and `labels[indices]` are dense targets for both label types.
    """

    def __init__(
        self, paths: Iterable[Path | str], labels: Labels, class_names: Sequence[str]
    ) -> None:
        self.paths = PathList.from_paths(paths)
        self.labels = to_sparse(labels, len(class_names)) if labels.ndim == 2 else labels
        self.class_names = class_names
        if len(self.paths) != len(labels):
            raise ValueError(f"labels has {len(labels)} rows, expected {len(self.paths)}")

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def multi_label(self) -> bool:
        """Whether an image can have any number of classes."""
        return self.labels.ndim == 2

    @property
    def targets(self) -> Tensor:
        """Class indices `[n]`, or a new dense `[n, num_classes]`, with -1 for an unknown label."""
        return to_dense(self.labels)

    @property
    def sparse_labels(self) -> SparseLabels:
        """The labels as a sparse `[n, num_classes]`, also for single-label data."""
        return to_sparse(self.labels, len(self.class_names))

    def class_counts(self) -> list[int]:
        """Return the number of positive images of each class."""
        return self.sparse_labels.count(POSITIVE).tolist()

    def subset(self, indices: Sequence[int]) -> "LabelledImages":
        """Return the images at `indices`, in that order."""
        paths = PathList([self.paths.strings[index] for index in indices])
        return self._replace(paths, self.sparse_labels.select(indices), self.class_names)

    def with_classes(self, class_names: Sequence[str], missing: int = NEGATIVE) -> "LabelledImages":
        """Renumber the labels by name.

        Args:
            class_names: The new classes. They must include every class that has a positive image.
            missing: The multi-label label of the classes that these images lack: 0 or -1 (unknown).

        Returns:
            The same images, with labels that index `class_names`.
        """
        remap_classes(np.flatnonzero(self.class_counts()), self.class_names, class_names)
        index_by_name = {name: index for index, name in enumerate(self.class_names)}
        indices = [index_by_name.get(name, len(self.class_names)) for name in class_names]
        labels = self.sparse_labels.append_classes(1, missing).select_classes(indices)
        return self._replace(self.paths, labels, class_names)

    def to_multi_label(self) -> "LabelledImages":
        """Return the same images as multi-label data."""
        return LabelledImages(self.paths, self.sparse_labels, self.class_names)

    def to_single_label(self) -> "LabelledImages":
        """Return the same images, each of which has one positive label, as single-label data."""
        class_indices = torch.tensor(self.sparse_labels.positives.indices, dtype=torch.int64)
        return LabelledImages(self.paths, class_indices, self.class_names)

    def concatenate(self, other: "LabelledImages") -> "LabelledImages":
        """Return these images followed by `other`, which has the same classes and label type."""
        if list(other.class_names) != list(self.class_names):
            raise ValueError("other.class_names must equal class_names; call with_classes first")
        if other.multi_label != self.multi_label:
            raise ValueError(f"other.multi_label must be {self.multi_label}")
        labels = self.sparse_labels.concatenate(other.sparse_labels)
        paths = PathList(self.paths.strings + other.paths.strings)
        return self._replace(paths, labels, self.class_names)

    def compute_digest(self) -> str:
        """Return a hash of the images' bytes, the labels and the class names, but not the paths."""
        labels = self.sparse_labels
        digest = hashlib.sha256(ascii((list(self.class_names), self.multi_label)).encode())
        entries = labels.entries.sorted_indices()
        for array in (entries.indptr, entries.indices, entries.data, labels.count(UNKNOWN)):
            digest.update(array.astype(np.int64).tobytes())
        digest.update(hash_files(self.paths.strings))  # Every rank must take part.
        return digest.hexdigest()

    def dataset(self, transform: Transform) -> ImageDataset:
        """Return a data set of (`transform(image)`, dense target) pairs."""
        return ImageDataset(self.paths, self.labels, transform)

    def _replace(
        self, paths: PathList, labels: SparseLabels, class_names: Sequence[str]
    ) -> "LabelledImages":
        images = LabelledImages(paths, labels, class_names)
        return images if self.multi_label else images.to_single_label()


def remap_classes(
    class_indices: np.ndarray, old_names: Sequence[str], new_names: Sequence[str]
) -> np.ndarray:
    """Convert indices into `old_names` to indices into `new_names`.

    Raises:
        InputError: If `class_indices` refers to a class that `new_names` lacks.
    """
    index_by_name = {name: index for index, name in enumerate(new_names)}
    mapping = np.array([index_by_name.get(name, -1) for name in old_names], np.int64)
    remapped = mapping[class_indices]
    if unknown := [old_names[index] for index in np.unique(class_indices[remapped < 0])]:
        raise InputError(f"classes that the training set lacks: {format_list(unknown)}")
    return remapped
