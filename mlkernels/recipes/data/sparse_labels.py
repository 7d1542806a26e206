"""A sparse matrix of positive, negative and unknown labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

POSITIVE, NEGATIVE, UNKNOWN = 1, 0, -1

_OFFSET = 2  # Entries store `label + _OFFSET`, because scipy.sparse may drop a stored 0.
_BLOCK_NUMEL = 2**22


@dataclass(frozen=True, eq=False)
class SparseLabels:
    """A matrix `[n, num_classes]` of labels: 1 is positive, 0 negative and -1 unknown.

    Only labels that differ from a default are stored, so memory is proportional to the number of
    annotations, also where most labels are unknown.

    Indexing returns a dense block, as it does for a tensor: `labels[3]`, `labels[[3, 5]]`,
    `labels[:, 100:200]`, `labels[rows, 7]`. Two lists select the outer product of rows and classes.
    The block is int8 if the matrix has an unknown label, and bool otherwise.

    Attributes:
        entries: The stored labels, plus 2.
        defaults: int8 `[k, num_classes]`: the negative or unknown labels of rows with no entries.
        default_indices: `[n]`: for each row, its row of `defaults`.
    """

    entries: sparse.csr_array
    defaults: np.ndarray
    default_indices: np.ndarray
    ndim: ClassVar[int] = 2

    @classmethod
    def from_pairs(
        cls,
        row_indices: ArrayLike,
        class_indices: ArrayLike,
        shape: tuple[int, int],
        values: ArrayLike = POSITIVE,
        default: ArrayLike = NEGATIVE,
    ) -> "SparseLabels":
        """Build the matrix from coordinates.

        Args:
            row_indices: `[k]`, in any order.
            class_indices: `[k]`. A repeated (row, class) pair takes its largest value.
            shape: (number of rows, number of classes).
            values: The label of all pairs, or of each.
            default: The label of the other pairs, 0 or -1: one value, or one for each class.

        Returns:
            The matrix.
        """
        coordinates = np.asarray(row_indices, np.int64), np.asarray(class_indices, np.int64)
        values = np.broadcast_to(np.asarray(values, np.int8), coordinates[0].shape)
        entries = sparse.csr_array(shape, dtype=np.int8)
        for label in np.unique(values):
            mask = values == label
            pairs = mask[mask], tuple(indices[mask] for indices in coordinates)
            entries = entries.maximum(sparse.csr_array(pairs, shape) * (label + _OFFSET))
        defaults = np.full((1, shape[1]), default, np.int8)
        return cls(entries, defaults, np.zeros(shape[0], np.int32))

    @classmethod
    def from_dense(cls, targets: Tensor) -> "SparseLabels":
        """Convert `targets` `[n, num_classes]`, whose negative values mean unknown."""
        dense = targets.cpu().sign().to(torch.int8).numpy()
        pairs = dense.nonzero()
        return cls.from_pairs(pairs[0], pairs[1], (len(dense), dense.shape[1]), dense[pairs])

    @property
    def shape(self) -> tuple[int, int]:
        """(number of rows, number of classes)."""
        return len(self), self.num_classes

    @property
    def num_classes(self) -> int:
        """The number of columns."""
        return self.defaults.shape[1]

    @cached_property
    def has_unknown(self) -> bool:
        """Whether any label is unknown."""
        return bool(self.count(UNKNOWN).any())

    @cached_property
    def positives(self) -> sparse.csr_array:
        """The positive labels, as a bool matrix with sorted indices."""
        return (self.entries == POSITIVE + _OFFSET).sorted_indices()

    def __len__(self) -> int:
        return len(self.default_indices)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int | np.integer):  # A data loader's call, without scipy's overhead.
            row = range(len(self))[index]
            span = slice(*self.entries.indptr[row : row + 2])
            dense = self.defaults[self.default_indices[row]].copy()
            dense[self.entries.indices[span]] = self.entries.data[span] - _OFFSET
            return torch.from_numpy(dense if self.has_unknown else dense.view(bool))
        keys = [_to_key(key) for key in (index if isinstance(index, tuple) else (index,))]
        block = self._select(*(key if isinstance(key, slice) else np.ravel(key) for key in keys))
        dense = block.defaults[block.default_indices]
        stored = block.entries.tocoo()
        dense[stored.coords] = stored.data - _OFFSET
        scalar_axes = [axis for axis, key in enumerate(keys) if getattr(key, "ndim", 1) == 0]
        dense = dense.squeeze(tuple(scalar_axes))
        return torch.from_numpy(dense if self.has_unknown else dense.view(bool))

    def count(self, label: int) -> np.ndarray:
        """Return how many rows have `label` (1, 0 or -1) in each class: int64 `[num_classes]`."""
        stored = self.entries.tocoo()
        row_counts = np.bincount(self.default_indices, minlength=len(self.defaults))
        is_replaced = self.defaults[self.default_indices[stored.row], stored.col] == label
        added, replaced = (
            np.bincount(stored.col[mask], minlength=self.num_classes)
            for mask in (stored.data == label + _OFFSET, is_replaced)
        )
        return row_counts @ (self.defaults == label) + added - replaced

    def select(self, indices: Any) -> "SparseLabels":
        """Return the rows given by a slice, integer `indices` or a mask, still sparse."""
        return self._select(_to_key(indices))

    def select_classes(self, indices: Any) -> "SparseLabels":
        """Return the columns given by a slice, integer `indices` or a mask, still sparse."""
        return self._select(slice(None), _to_key(indices))

    def replace(
        self, row_indices: ArrayLike, class_indices: ArrayLike, values: ArrayLike
    ) -> "SparseLabels":
        """Return the matrix with the labels `values` at the given coordinates, each `[k]`."""
        updates = SparseLabels.from_pairs(row_indices, class_indices, self.shape, values).entries
        entries = self.entries - self.entries * (updates > 0) + updates
        return SparseLabels(entries, self.defaults, self.default_indices)

    def append_classes(self, class_count: int, label: int) -> "SparseLabels":
        """Return the matrix with `class_count` more columns, filled with `label` (0 or -1)."""
        entries = self.entries.copy()
        entries.resize(len(self), self.num_classes + class_count)
        defaults = np.pad(self.defaults, [(0, 0), (0, class_count)], constant_values=label)
        return SparseLabels(entries, defaults, self.default_indices)

    def concatenate(self, other: "SparseLabels") -> "SparseLabels":
        """Return these rows followed by those of `other`."""
        return SparseLabels(
            sparse.vstack([self.entries, other.entries], format="csr"),
            np.concatenate([self.defaults, other.defaults]),
            np.concatenate([self.default_indices, other.default_indices + len(self.defaults)]),
        )

    def to_dense(self) -> Tensor:
        """Return the whole matrix as a tensor `[n, num_classes]`."""
        return self[:]

    @cached_property
    def _columns(self) -> sparse.csc_array:
        return self.entries.tocsc()

    def _select(self, rows: Any, classes: Any = None) -> "SparseLabels":
        if classes is None:
            return SparseLabels(self.entries[rows], self.defaults, self.default_indices[rows])
        if isinstance(rows, slice) and rows == slice(None):
            entries = self._columns[:, classes].tocsr()
        else:
            entries = self.entries[rows][:, classes]
        return SparseLabels(entries, self.defaults[:, classes], self.default_indices[rows])


Labels = Tensor | SparseLabels
"""Class indices `[n]` for single-label data, or `[n, num_classes]` labels for multi-label data."""


def _to_key(index: slice | int | Sequence[int] | np.ndarray | Tensor) -> slice | np.ndarray:
    if isinstance(index, slice):
        return index
    key = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
    return np.flatnonzero(key) if key.dtype == bool else key.astype(np.int64, copy=False)


def iter_class_blocks(labels: Labels, numel: int = _BLOCK_NUMEL) -> Iterator[tuple[slice, Tensor]]:
    """Yield (class slice, `labels[:, class slice]`) in blocks of about `numel` labels."""
    row_count, num_classes = labels.shape
    block_size = max(1, numel // max(1, row_count))
    for start in range(0, num_classes, block_size):
        classes = slice(start, min(start + block_size, num_classes))
        yield classes, labels[:, classes]


def to_sparse(labels: Labels, num_classes: int) -> SparseLabels:
    """Return `labels` as a sparse matrix. Class indices `[n]` become one-hot rows."""
    if isinstance(labels, SparseLabels):
        return labels
    if labels.ndim == 2:
        return SparseLabels.from_dense(labels)
    shape = len(labels), num_classes
    return SparseLabels.from_pairs(np.arange(len(labels)), labels.cpu().numpy(), shape)


def to_dense(labels: Labels) -> Tensor:
    """Return a tensor unchanged, and a sparse matrix as a dense `[n, num_classes]`."""
    return labels.to_dense() if isinstance(labels, SparseLabels) else labels
