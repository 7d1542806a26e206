"""Image decoding and preprocessing. Only the data set and the augmentation import torch."""

from typing import TYPE_CHECKING

from mlkernels.utils.lazy_imports import export_lazily

if TYPE_CHECKING:
    from mlkernels.recipes.images.bit_depth import BIT_DEPTHS, detect_bit_depth
    from mlkernels.recipes.images.dataset import ImageDataset, Transform
    from mlkernels.recipes.images.decoding import convert_to_rgb, read_geometry, read_image
    from mlkernels.recipes.images.files import ImageReadError
    from mlkernels.recipes.images.preprocessing import Preprocessing

__all__ = [
    "BIT_DEPTHS",
    "ImageDataset",
    "ImageReadError",
    "Preprocessing",
    "Transform",
    "convert_to_rgb",
    "detect_bit_depth",
    "read_geometry",
    "read_image",
]

export_lazily(__name__)
