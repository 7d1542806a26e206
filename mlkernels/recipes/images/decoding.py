"""Decoding an image file to what a viewer displays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image

from mlkernels.recipes.images.bit_depth import convert_to_8_bit
from mlkernels.recipes.images.files import open_image_file, pixel_budget

ALPHA_BACKGROUND = (255, 255, 255)

_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    path: Path | str, *, min_size: Sequence[int] | None = None, bit_depth: int | None = 16
) -> Image.Image:
    """Decode an image file of up to 300 megapixels.

    Args:
        path: The file.
        min_size: A (height, width) that suffices. A JPEG is then decoded at 1/2, 1/4 or 1/8 of its
            size, which is several times faster. Boxes refer to the full size, the default.
        bit_depth: The significant bits of 16- and 32-bit integer samples. None means 16, but
            refuses an image that would be nearly black.

    Returns:
        An 8-bit RGB image, rotated by its EXIF orientation, with transparency composited on white.

    Raises:
        ImageReadError: If the file is missing, corrupt or too large, or a value is out of range.
    """
    with decode_image(path, min_size, bit_depth) as image:
        return _detach(image)


@contextmanager
def decode_image(
    path: Path | str, min_size: Sequence[int] | None, bit_depth: int | None
) -> Iterator[Image.Image]:
    """Yield the pixels of `read_image` without a copy. The block holds them in `pixel_budget`."""
    with open_image_file(path) as image:
        pixel_count = image.width * image.height
        if min_size:
            image.draft(None, (max(min_size),) * 2)  # A square suffices in any orientation.
        if not image.info.get("progressive"):  # Otherwise libjpeg buffers all coefficients.
            pixel_count = image.width * image.height
        with pixel_budget.reserve(pixel_count):
            try:
                yield _convert_to_rgb(image, bit_depth)
            finally:
                image.close()


def read_geometry(path: Path | str) -> tuple[int, int, int]:
    """Read the size and orientation of an image file from its metadata.

    Args:
        path: The file.

    Returns:
        The width and height of `read_image(path)`, and the EXIF orientation (1 to 8).

    Raises:
        ImageReadError: If the file is missing or its header is corrupt.
    """
    with open_image_file(path) as image:
        width, height = image.size
        orientation = _get_orientation(image)
        # Pillow's TIFF plugin already reports the size after rotation.
        if orientation >= 5 and image.format != "TIFF":
            width, height = height, width
        return width, height, orientation


def convert_to_rgb(image: Image.Image, bit_depth: int | None = 16) -> Image.Image:
    """Return a copy of a PIL `image` in any mode, converted as `read_image` converts a file."""
    return _detach(_convert_to_rgb(image, bit_depth))


def _convert_to_rgb(image: Image.Image, bit_depth: int | None) -> Image.Image:
    """Return the displayed pixels, which may be `image` itself."""
    converted = convert_to_8_bit(image, bit_depth)
    # After loading: Pillow rotates a TIFF itself, and removes the tag.
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
    if converted.has_transparency_data:
        background = Image.new("RGBA", converted.size, ALPHA_BACKGROUND)
        converted = Image.alpha_composite(background, converted.convert("RGBA"))
    if converted.mode != "RGB":
        converted = converted.convert("RGB")
    return converted if transpose is None else converted.transpose(transpose)


def _detach(image: Image.Image) -> Image.Image:
    copy = image.copy()
    copy.info = {}  # Without the orientation tag, a second conversion does not rotate again.
    return copy


def _get_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Corrupt EXIF data does not affect the pixels; viewers ignore it too.
        return 1
    return int(orientation) if orientation and orientation in _TRANSPOSE_BY_ORIENTATION else 1
