"""From an image file to a model's input."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images.bit_depth import BIT_DEPTHS
from mlkernels.recipes.images.decoding import ALPHA_BACKGROUND, convert_to_rgb, decode_image

if TYPE_CHECKING:
    from torch import Tensor

    from mlkernels.recipes.images.augmentation import Augmentation

ImageLike = Path | str | Image.Image

# The multiples of the output size that scaled JPEG decoding, and then a box filter, leave at least.
_OVERSAMPLING, _REDUCING_GAP = 2, 3


@dataclass(frozen=True)
class Preprocessing:
    """Resizes and normalizes an image. It does not crop, which could remove a labeled object.

    Attributes:
        size: The output (height, width).
        mean: The mean of each channel, for values in [0, 1].
        std: The standard deviation of each channel.
        bit_depth: The significant bits of 16-bit files, as in `read_image`.
        reduced_decoding: Whether a large file is decoded at no less than twice `size`, instead of
            in full. That is several times faster, and changes pixels by about 0.2 of 255.
    """

    size: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    bit_depth: int | None = None
    reduced_decoding: bool = True

    def __post_init__(self) -> None:
        if self.bit_depth is not None and self.bit_depth not in BIT_DEPTHS:
            raise InputError(f"bit_depth must be from 8 to 16, got {self.bit_depth!r}")

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a saved model's `preprocessing`. Absent keys mean full decoding, at 16 bits."""
        return cls(**{"bit_depth": 16, "reduced_decoding": False, **config})

    def __call__(self, image: Image.Image) -> "Tensor":
        """Convert an RGB image to a float32 tensor `[3, height, width]`."""
        import torch  # Not at the top: ONNX models run without it.

        return torch.from_numpy(self.normalize(np.asarray(self.resize(image))))

    def read(self, image: ImageLike) -> Image.Image:
        """Return a file or a PIL `image` as an upright RGB image of `size`."""
        if isinstance(image, Image.Image):
            return self.resize(convert_to_rgb(image, self.bit_depth))
        with decode_image(image, self.min_decoded_size, self.bit_depth) as decoded:
            return self.resize(decoded, _REDUCING_GAP if self.reduced_decoding else None)

    @property
    def min_decoded_size(self) -> tuple[int, int] | None:
        """The `min_size` of `read_image`."""
        return (_OVERSAMPLING * max(self.size),) * 2 if self.reduced_decoding else None

    def resize(self, image: Image.Image, reducing_gap: float | None = None) -> Image.Image:
        """Resize `image` to `size`, with Pillow's antialiased bicubic filter."""
        height, width = self.size
        return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=reducing_gap)

    def normalize(self, images: np.ndarray) -> np.ndarray:
        """Convert uint8 `[..., H, W, 3]` to the model's float32 `[..., 3, H, W]`."""
        pixels = np.moveaxis(images, -1, -3).astype(np.float32, order="C")
        mean, std = np.array([self.mean, self.std], np.float32)[..., None, None]
        pixels /= 255
        pixels -= mean
        pixels /= std
        return pixels

    def describe(self) -> dict[str, Any]:
        """Return every step as JSON data, for programs that do not use this class."""
        return asdict(self) | {
            "draft_size": self.min_decoded_size,
            "exif_transpose": True,
            "color_mode": "RGB",
            "alpha_background": ALPHA_BACKGROUND,
            "crop": False,
            "resample": "bicubic",
            "antialias": True,
            "reducing_gap": _REDUCING_GAP if self.reduced_decoding else None,
            "divisor": 255,
            "layout": "NCHW",
        }

    def augmented(self, *, mirror: bool = False) -> "Augmentation":
        """Return this transform preceded by a random crop, for fine-tuning.

        Args:
            mirror: Also flip half of the images horizontally. No class may depend on left or right.
        """
        from mlkernels.recipes.images.augmentation import Augmentation  # It imports torch.

        return Augmentation(self, mirror)
