"""The feature cache: a frozen backbone's outputs, in a file that may be larger than memory."""

import errno
import hashlib
import json
import logging
import math
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset

from mlkernels.recipes import distributed
from mlkernels.recipes.backbone import call_model, preprocessing_for
from mlkernels.recipes.data.hashing import hash_files
from mlkernels.recipes.data.labels import LabelledImages
from mlkernels.recipes.data.sparse_labels import Labels, to_dense
from mlkernels.recipes.data.temporary import (
    open_shared_temporary_directory,
    remove_stale_directories,
)
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import ImageDataset, Preprocessing
from mlkernels.recipes.progress import track_progress

logger = logging.getLogger(__name__)

# Part of the cache key. Increment it when a change to image decoding changes the pixels.
_CACHE_VERSION = 2
_DTYPE = np.dtype(np.float32)
_DISK_SPACE_ADVICE = "Put --cache on a larger disk, lower --image-size, or use --finetune."


@dataclass(frozen=True)
class FeatureDataset(Dataset[tuple[Tensor, Tensor]]):
    """A data set of (features, dense target) pairs.

    Attributes:
        features: float32 `[n, C]`, `[n, S, C]` or `[n, C, h, w]`, memory-mapped.
        labels: Class indices `[n]`, or `SparseLabels`.
    """

    features: np.ndarray
    labels: Labels

    @property
    def width(self) -> int:
        """The number of channels, `C`."""
        return int(self.features.shape[2 if self.features.ndim == 3 else 1])

    @property
    def targets(self) -> Tensor:
        """Class indices `[n]`, or a new dense bool `[n, num_classes]`."""
        return to_dense(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.features[index]), self.labels[index]


def cache_features(
    extractor: nn.Module,
    images: LabelledImages,
    directory: Path | str,
    *,
    batch_size: int = 32,
    workers: int = 0,
    preprocessing: Preprocessing | None = None,
) -> FeatureDataset:
    """Compute the features of `images`, or load them from an earlier call.

    The cache key is a hash of the weights, the preprocessing and the images' bytes. A truncated
    cache file is rebuilt. Under torchrun each rank computes one shard.

    Args:
        extractor: A module from `Backbone.extractor()`. It runs on its own device.
        images: The images and their labels.
        directory: The cache directory, which all ranks must share. It is created if necessary.
        batch_size: The number of images in a forward pass.
        workers: The number of processes that decode images.
        preprocessing: By default, `preprocessing_for(extractor)`.

    Returns:
        The memory-mapped features, with the labels of `images`.

    Raises:
        InputError: If `images` is empty, or the features do not fit on the disk.
    """
    if len(images) == 0:
        raise InputError("images must contain at least 1 image, got 0")
    directory = Path(directory)
    preprocessing = preprocessing or preprocessing_for(extractor)
    dataset = images.dataset(preprocessing)
    key = hash_model(extractor, preprocessing).encode() + hash_files(images.paths.strings)
    path = directory / f"{hashlib.sha256(key).hexdigest()[:32]}.npy"
    distributed.run_on_rank_zero(lambda: remove_stale_directories(directory))
    if not distributed.run_on_rank_zero(lambda: _validate_or_remove(path, len(images))):
        try:
            with open_shared_temporary_directory(directory) as temp_directory:
                partial_path = temp_directory / path.name
                _extract_features(extractor.eval(), dataset, partial_path, batch_size, workers)
                distributed.run_on_rank_zero(lambda: partial_path.replace(path))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(
                f"Cannot write features to {directory}: {error.strerror}. {_DISK_SPACE_ADVICE}"
            ) from error
    return FeatureDataset(np.load(path, mmap_mode="r"), images.labels)


def hash_model(model: nn.Module, preprocessing: Preprocessing) -> str:
    """Return rank 0's hash of a model's layers and weights, and of its input's preprocessing."""
    # Not a `repr`, which differs between the tuples of a new model and the lists of a loaded one.
    description = json.dumps([_CACHE_VERSION, asdict(preprocessing)])
    digest = hashlib.sha256(f"{description}{type(model).__bases__}{model}".encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.float().cpu().numpy().tobytes())
    return distributed.run_on_rank_zero(digest.hexdigest)


def _validate_or_remove(path: Path, row_count: int) -> bool:
    """Return whether `path` is a complete cache file, and remove it if it is not."""
    if not path.exists():
        return False
    try:
        features = np.lib.format.open_memmap(path, "r")
        if features.dtype == _DTYPE and features.shape[:1] == (row_count,):
            return True
    except ValueError:
        pass
    logger.warning("Rebuilding the corrupt feature cache %s", path)
    path.unlink(missing_ok=True)
    return False


@torch.no_grad()
def _extract_features(
    extractor: nn.Module, dataset: ImageDataset, path: Path, batch_size: int, workers: int
) -> None:
    weight = next(extractor.parameters())
    shape = call_model(extractor, dataset[0][0][None].to(weight)).shape[1:]
    header_bytes = distributed.run_on_rank_zero(
        lambda: _allocate_file(path, (len(dataset), *shape))
    )
    local_indices = distributed.get_shard(len(dataset))
    loader = DataLoader(Subset(dataset, local_indices), batch_size, num_workers=workers)
    # Not a memory map: on a full disk, writing to one raises SIGBUS instead of an exception.
    with path.open("r+b") as file:
        file.seek(header_bytes + local_indices.start * math.prod(shape) * _DTYPE.itemsize)
        for pixels, _ in track_progress(loader, "Caching features"):
            file.write(call_model(extractor, pixels.to(weight)).float().cpu().numpy().tobytes())
        file.flush()
        os.fsync(file.fileno())
    distributed.all_gather(None)  # Barrier: every shard is written.


def _allocate_file(path: Path, shape: tuple[int, ...]) -> int:
    """Create a `.npy` file of `shape`, and return the size of its header in bytes."""
    required_bytes = math.prod(shape) * _DTYPE.itemsize
    free_bytes = shutil.disk_usage(path.parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"The features require {required_bytes / 1e9:.1f} GB, but {path.parent} has "
            f"{free_bytes / 1e9:.1f} GB free. {_DISK_SPACE_ADVICE}"
        )
    return np.lib.format.open_memmap(path, "w+", _DTYPE, shape).offset
