"""Logits that may be larger than memory."""

import tempfile
from typing import Self

import torch
from torch import Tensor

from mlkernels.recipes.errors import InputError

_MAX_MEMORY_BYTES = 2**28
_TILE_NUMEL = 2**24


class LogitFile:
    """A float32 matrix `[n, num_classes]` that is written by rows and read by blocks of classes.

    Above 256 MB it is kept in a temporary file, as tiles of rows in class-major order, so a block
    of classes takes one read for each tile. Use it as a context manager, which deletes the file.

    Args:
        num_classes: The number of columns.
    """

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._tile_row_counts: list[int] = []
        self._pending: list[Tensor] = []
        self._pending_row_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return sum(self._tile_row_counts) + self._pending_row_count

    @property
    def shape(self) -> tuple[int, int]:
        """(number of rows, number of classes)."""
        return len(self), self.num_classes

    def append(self, logits: Tensor) -> None:
        """Add a copy of the rows `logits`, `[B, num_classes]`."""
        if logits.shape[1:] != (self.num_classes,):
            raise ValueError(f"logits must be [B, {self.num_classes}], got {list(logits.shape)}")
        self._pending.append(logits.detach().to("cpu", torch.float32, copy=True))
        self._pending_row_count += len(logits)
        if self._pending_row_count * self.num_classes >= _TILE_NUMEL:
            self._write_tile()

    def __getitem__(self, index: tuple[slice, slice]) -> Tensor:
        """Return the tensor `[rows, start:stop]`."""
        rows, columns = index
        start, stop, step = columns.indices(self.num_classes)
        if step != 1:
            raise ValueError(f"the step of the class slice must be 1, got {step}")
        self._write_tile()
        tiles, offset = [torch.empty(stop - start, 0, dtype=torch.float32)], 0
        for row_count in self._tile_row_counts:
            tiles.append(torch.empty(stop - start, row_count, dtype=torch.float32))
            self._file.seek(torch.float32.itemsize * (offset + start * row_count))
            self._file.readinto(tiles[-1].numpy())
            offset += row_count * self.num_classes
        return torch.cat(tiles, 1).T[rows]

    def _write_tile(self) -> None:
        if not self._pending_row_count:
            return
        tile = torch.cat([batch.T for batch in self._pending], 1).contiguous()
        try:
            self._file.seek(0, 2)
            self._file.write(tile.numpy())
        except OSError as error:
            raise InputError(
                f"Cannot write logits to {tempfile.gettempdir()}: {error.strerror}. They take 4 "
                "bytes for each image and class; set TMPDIR to a directory on a larger disk."
            ) from error
        self._tile_row_counts.append(self._pending_row_count)
        self._pending, self._pending_row_count = [], 0


Logits = Tensor | LogitFile
"""Logits `[n, N]`, in memory or in a file."""
