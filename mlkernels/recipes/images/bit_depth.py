"""Images with more than 8 bits in a sample.

Cameras and scanners store 10 or 12 significant bits in 16, and the file does not record how many.
Scaling each image by its own maximum would discard its brightness, so a data set has one bit depth.
"""

import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images.files import open_image_file, pixel_budget

BIT_DEPTHS = range(8, 17)
# An image is nearly black if its maximum leaves this many of the high bits unused.
_DARK_BIT_COUNT = 4
_WIDE_COLOR_RAW_MODE = re.compile(r"RGB[AX]?;16[BLN]")
_CHUNK_SIZE = 1024


def detect_bit_depth(paths: Iterable[Path | str]) -> int | None:
    """Find the number of significant bits in the 16- and 32-bit integer images of a data set.

    Args:
        paths: The image files. Of 8-bit images only the header is read.

    Returns:
        The smallest of 8, 10, 12, 14 and 16 that holds every value, or None without such images.

    Raises:
        InputError: A file is unreadable, or that bit depth would leave some image nearly black.
    """
    maxima: dict[Path | str, int] = {}
    with ThreadPoolExecutor() as pool:
        for chunk in batched(paths, _CHUNK_SIZE):  # `map` creates every future at once.
            pairs = zip(chunk, pool.map(_read_maximum, chunk), strict=True)
            maxima |= {path: maximum for path, maximum in pairs if maximum}
    if not maxima:
        return None
    brightest = max(maxima, key=maxima.__getitem__)
    bit_depth = next(depth for depth in BIT_DEPTHS[::2] if maxima[brightest] < 2**depth)
    if dark := [f"{p} (maximum {m})" for p, m in maxima.items() if _is_dark(m, bit_depth)]:
        raise InputError(
            f"The bit depth is ambiguous: {brightest} has values up to {maxima[brightest]}, but at "
            f"{bit_depth} bits these images are nearly black: {format_list(dark)}. Rescale all "
            f"images to one range, or pass --bit-depth {bit_depth} if they are that dark."
        )
    return bit_depth


def convert_to_8_bit(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Load `image`, and rescale it if it has wider samples, which `Image.convert` would clip.

    Args:
        image: An image in any mode.
        bit_depth: The significant bits of wider integer samples. None means 16, unless the result
            would be nearly black.

    Raises:
        InputError: A value is out of range, or `bit_depth` is None and ambiguous.
    """
    if image.mode == "F":
        samples = np.asarray(image)
        _check_range(samples, 1, "rescale the image to 8 or 16 bits")
        return Image.fromarray((samples * 255).round().astype(np.uint8))
    if not _has_wide_samples(image) or (bit_depth == 16 and image.mode.startswith("RGB")):
        image.load()
        return image
    samples = _read_wide_samples(image)
    maximum = int(samples.max())
    if bit_depth in (None, 16) and image.mode == "I" and image.format != "PPM" and maximum < 256:
        bit_depth = 8  # 8-bit values in an array of the default integer type.
    if bit_depth is None and maximum > 0 and _is_dark(maximum, 16):
        raise InputError(
            f"its bit depth is ambiguous: the 16-bit values reach only {maximum}; pass --bit-depth"
        )
    bit_depth = bit_depth or 16
    _check_range(samples, 2**bit_depth - 1, f"rescale the image, or change --bit-depth {bit_depth}")
    converted = Image.fromarray((samples >> (bit_depth - 8)).astype(np.uint8))
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    return converted


def _is_dark(maximum: int, bit_depth: int) -> bool:
    return maximum.bit_length() <= bit_depth - _DARK_BIT_COUNT


def _check_range(samples: np.ndarray, limit: int, advice: str) -> None:
    minimum, maximum = samples.min(), samples.max()
    if not 0 <= minimum <= maximum <= limit:
        raise InputError(
            f"pixel values of type {samples.dtype.name} must be in [0, {limit}], got "
            f"[{minimum:g}, {maximum:g}]; {advice}"
        )


def _read_maximum(path: Path | str) -> int | None:
    with open_image_file(path) as image:
        if not _has_wide_samples(image):
            return None
        with pixel_budget.reserve(4 * image.width * image.height):
            samples = _read_wide_samples(image)
            _check_range(samples, 2**16 - 1, "rescale the image to 8 or 16 bits")
            return int(samples.max())


def _has_wide_samples(image: Image.Image) -> bool:
    if image.mode.startswith("I"):
        return True
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return False
    raw_mode = _get_raw_mode(image.tile[0].args) if image.filename and image.tile else ""
    return _WIDE_COLOR_RAW_MODE.fullmatch(raw_mode) is not None


def _get_raw_mode(decoder_arguments: Any) -> str:
    return decoder_arguments if isinstance(decoder_arguments, str) else decoder_arguments[0]


def _read_wide_samples(image: Image.Image) -> np.ndarray:
    """Return integers `[H, W]`, or `[H, W, 3]` without the alpha channel."""
    if image.mode.startswith("I"):
        return np.asarray(image)
    # Pillow keeps the high bytes of 16-bit color. The opposite byte order gives the low bytes.
    assert isinstance(image, ImageFile.ImageFile)
    with Image.open(image.filename) as swapped:
        swapped.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in swapped.tile]
        low_bytes = np.asarray(swapped)[..., :3]
    samples = np.asarray(image)[..., :3].astype(np.uint16)
    samples <<= 8
    samples |= low_bytes
    return samples


def _swap_byte_order(decoder_arguments: Any) -> Any:
    raw_mode = _get_raw_mode(decoder_arguments)
    is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
    raw_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    return raw_mode if isinstance(decoder_arguments, str) else (raw_mode, *decoder_arguments[1:])
