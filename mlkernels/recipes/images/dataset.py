"""A PyTorch data set of image files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from mlkernels.recipes.images.augmentation import Augmentation
from mlkernels.recipes.images.decoding import read_image
from mlkernels.recipes.images.preprocessing import Preprocessing

Transform = Callable[[Image.Image], Tensor]


class _IndexableLabels(Protocol):
    def __getitem__(self, index: int, /) -> Tensor: ...


@dataclass(frozen=True)
class ImageDataset(Dataset[tuple[Tensor, Tensor]]):
    """A data set of (transformed image, target) pairs.

    Attributes:
        paths: The image files.
        labels: `labels[i]` is the dense target of image `i`.
        transform: Converts a decoded image to a tensor. A `Preprocessing` or its augmentation also
            sets the decoded size and the bit depth; any other receives the full image.
    """

    paths: Sequence[Path]
    labels: _IndexableLabels
    transform: Transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        path = self.paths[index]
        match self.transform:
            case Preprocessing() as preprocessing:
                image = preprocessing.read(path)
            case Augmentation(preprocessing):
                min_size, bit_depth = preprocessing.min_decoded_size, preprocessing.bit_depth
                image = read_image(path, min_size=min_size, bit_depth=bit_depth)
            case _:
                image = read_image(path)
        return self.transform(image), self.labels[index]
