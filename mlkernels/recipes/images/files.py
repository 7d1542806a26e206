"""Opening image files, within limits on their size and on the memory of all decoding threads."""

import importlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import Image, ImageFile

from mlkernels.recipes.data.image_suffixes import HEIF_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from mlkernels.recipes.errors import InputError

MAX_PIXELS = 300_000_000
MAX_CONCURRENT_PIXELS = 128_000_000
# glibc returns a block above 32 MiB to the system, but keeps smaller ones in each thread's arena.
_BLOCK_BYTES = 64 * 2**20


class ImageReadError(InputError, OSError):
    """An image file cannot be opened or decoded. The message names the file."""


@contextmanager
def open_image_file(path: Path | str) -> Iterator[ImageFile.ImageFile]:
    """Read the header of an image file. Any error in the block becomes an `ImageReadError`."""
    suffix = Path(path).suffix.lower()
    if suffix in UNSUPPORTED_IMAGE_SUFFIXES:
        raise ImageReadError(f"{path}: {suffix} files are not supported; convert it to JPEG or PNG")
    if not _register_heif_plugin() and suffix in HEIF_SUFFIXES:
        raise ImageReadError(f"{path}: {suffix} files need a plugin: install mlkernels-heads[heic]")
    try:
        with _pillow_settings.override(), Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise ImageReadError(f"{path}: it exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many exception types.
        raise ImageReadError(f"{path}: {str(error).strip() or repr(error)}") from error


@cache
def _register_heif_plugin() -> bool:
    """Return whether pillow-heif is installed. It is optional, because its wheels are GPL."""
    try:
        importlib.import_module("pillow_heif").register_heif_opener()
    except ModuleNotFoundError:
        return False
    return True


class _PillowSettings:
    """Sets Pillow's global pixel limit and block size, but only while a file is open here."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_count = 0
        self._original_settings: tuple[int | None, int]

    @contextmanager
    def override(self) -> Iterator[None]:
        with self._lock:
            if not self._open_count:
                self._original_settings = self._exchange(MAX_PIXELS, _BLOCK_BYTES)
            self._open_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_count -= 1
                if not self._open_count:
                    self._exchange(*self._original_settings)

    @staticmethod
    def _exchange(max_pixels: int | None, block_bytes: int) -> tuple[int | None, int]:
        previous_settings = Image.MAX_IMAGE_PIXELS, Image.core.get_block_size()
        Image.MAX_IMAGE_PIXELS = max_pixels
        Image.core.set_block_size(block_bytes)
        return previous_settings


class PixelBudget:
    """A weighted semaphore over the pixels that all threads hold decoded."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._available = capacity
        self._condition = threading.Condition()

    @contextmanager
    def reserve(self, pixel_count: int) -> Iterator[None]:
        """Wait until `pixel_count` pixels are available. A count above the capacity runs alone."""
        pixel_count = min(pixel_count, self._capacity)
        with self._condition:
            self._condition.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._available += pixel_count
                self._condition.notify_all()


_pillow_settings = _PillowSettings()
pixel_budget = PixelBudget(MAX_CONCURRENT_PIXELS)
