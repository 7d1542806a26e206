"""Random crops for fine-tuning."""

import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from mlkernels.recipes.images.preprocessing import Preprocessing

_MIN_AREA_FRACTION = 0.7
_MAX_ASPECT_CHANGE = 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """A random crop and optional mirroring, from torch's generator, followed by `preprocessing`.

    The crop's aspect ratio is relative to the image's own, because inference sees the whole image.
    """

    preprocessing: Preprocessing
    mirror: bool = False

    def __call__(self, image: Image.Image) -> Tensor:
        area_draw, aspect_draw, x_draw, y_draw, mirror_draw = torch.rand(5).tolist()
        area = _MIN_AREA_FRACTION + (1 - _MIN_AREA_FRACTION) * area_draw
        # Up to 1 / area, both sides stay within the image.
        aspect = min(_MAX_ASPECT_CHANGE, 1 / area) ** (2 * aspect_draw - 1)
        width = image.width * min(1, math.sqrt(area * aspect))
        height = image.height * min(1, math.sqrt(area / aspect))
        left, top = (image.width - width) * x_draw, (image.height - height) * y_draw
        box = left, top, min(left + width, image.width), min(top + height, image.height)
        output_height, output_width = self.preprocessing.size
        crop = image.resize((output_width, output_height), Image.Resampling.BICUBIC, box)
        pixels = self.preprocessing(crop)
        return pixels.flip(2) if self.mirror and mirror_draw < 0.5 else pixels
