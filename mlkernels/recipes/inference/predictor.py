"""The prediction loop that PyTorch and ONNX models share. It imports neither runtime."""

import math
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images.files import ImageReadError
from mlkernels.recipes.images.preprocessing import ImageLike, Preprocessing

DEFAULT_BATCH_SIZE = 32

ErrorHandler = Callable[[Path, Exception], None]
# An image's pixels or probabilities, or the reason why it has none.
_Result = np.ndarray | ImageReadError


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of `Classifier.tag` for one image. It unpacks as `path, labels, scores`.

    Attributes:
        path: The image file.
        class_names: The name of every class.
        probabilities: float32 `[N]`, in the order of `class_names`.
        label_indices: The indices of the predicted classes, most probable first.
    """

    path: Path
    class_names: Sequence[str] = field(repr=False)
    probabilities: np.ndarray = field(repr=False)
    label_indices: list[int]

    @property
    def labels(self) -> list[str]:
        """The predicted class names, most probable first. A single-label model gives one."""
        return [self.class_names[index] for index in self.label_indices]

    @cached_property
    def scores(self) -> dict[str, float]:
        """The probability of every class, by name. It is built on first access."""
        return dict(zip(self.class_names, self.probabilities.tolist(), strict=True))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.path, self.labels, self.scores))


class Predictor(ABC):
    """Runs a model over a stream of images, in order and in constant memory.

    On the CPU, each worker thread decodes a few images and runs the model on them, so every core
    is busy and none is oversubscribed, whichever step is slower. Otherwise the workers only decode,
    while the calling thread runs the model.

    Args:
        class_names: The name of each output.
        multi_label: Whether an image may have several labels.
        preprocessing: Converts an image to the model's input.
        thresholds: Each class's decision threshold; unused by a single-label model.
    """

    # The most images in a worker's forward pass. None if workers must not run the model.
    worker_batch_size: int | None

    def __init__(
        self,
        class_names: Sequence[str],
        multi_label: bool,
        preprocessing: Preprocessing,
        thresholds: Sequence[float],
    ) -> None:
        self.class_names, self.multi_label = class_names, multi_label
        self.preprocessing = preprocessing
        self.thresholds = np.array(thresholds, np.float32)

    @abstractmethod
    def compute_probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Map `B` resized uint8 images `[H, W, 3]` to float32 probabilities `[B, N]`."""

    def get_default_worker_count(self) -> int:
        """Return the number of CPUs that this process may use."""
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def map_model_calls[T, R](
        self, function: Callable[[T], R], items: Iterable[T], workers: int, prefetch: int
    ) -> Iterator[R]:
        """Map a `function` that runs the model over `items`, as `map_in_threads` does."""
        return map_in_threads(function, items, workers, prefetch)

    def iter_probabilities[Image: ImageLike](
        self,
        images: Iterable[Image],
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        workers: int | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[tuple[list[Image], np.ndarray]]:
        """Yield up to `batch_size` of `images` at a time, with float32 probabilities `[B, N]`.

        The arguments are those of `tag`, and an image may also be a PIL image.
        """
        for batch in batched(self._iter_rows(images, batch_size, workers, on_error), batch_size):
            yield [image for image, _ in batch], np.stack([row for _, row in batch])

    def tag(
        self,
        paths: Iterable[Path | str],
        *,
        threshold: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        workers: int | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[Prediction]:
        """Return an iterator with a `Prediction` for each readable file, as `Classifier.tag`."""
        if isinstance(paths, str | os.PathLike):
            raise TypeError(f"paths must be an iterable of files, got the single path {paths!r}")
        thresholds = self.thresholds
        if threshold is not None:
            if not self.multi_label:
                raise InputError(f"threshold={threshold} needs a multi-label model")
            if not 0 <= threshold <= 1:
                raise InputError(f"threshold must be from 0 to 1, got {threshold}")
            thresholds = np.full_like(thresholds, threshold)
        rows = self._iter_rows(map(Path, paths), batch_size, workers, on_error)
        return (
            Prediction(path, self.class_names, row, self._select_labels(row, thresholds))
            for path, row in rows
        )

    def _select_labels(self, row: np.ndarray, thresholds: np.ndarray) -> list[int]:
        if not self.multi_label:
            return [int(row.argmax())]
        indices = np.flatnonzero(row >= thresholds)
        return list(indices[np.argsort(-row[indices], kind="stable")].tolist())

    def _iter_rows[Image: ImageLike](
        self,
        images: Iterable[Image],
        batch_size: int,
        workers: int | None,
        on_error: ErrorHandler | None,
    ) -> Iterator[tuple[Image, np.ndarray]]:
        """Check the arguments now, and return a lazy iterator of (image, probabilities `[N]`)."""
        workers = self.get_default_worker_count() if workers is None else workers
        for name, value in (("batch_size", batch_size), ("workers", workers)):
            if not isinstance(value, Integral) or value < 1:
                raise InputError(f"{name} must be a positive integer, got {value!r}")
        batches = self._iter_batches(iter(images), batch_size, workers)
        return _handle_errors(chain.from_iterable(batches), on_error)

    def _iter_batches[Image: ImageLike](
        self, images: Iterator[Image], batch_size: int, workers: int
    ) -> Iterator[list[tuple[Image, _Result]]]:
        chunk_size = max(1, min(batch_size // workers, self.worker_batch_size or 1))
        # With few images there are few workers, and each model call gets the remaining cores.
        first_images = list(islice(images, workers * chunk_size))
        images, workers = chain(first_images, images), min(workers, len(first_images))
        if workers > 1 and self.worker_batch_size:
            chunks = batched(images, math.ceil(len(first_images) / workers))
            yield from self.map_model_calls(
                lambda chunk: self._run_model([*map(self._decode, chunk)]),
                chunks,
                workers,
                max(2 * workers, 2 * batch_size // chunk_size),
            )
        elif workers:
            decoded = map_in_threads(self._decode, images, workers, 2 * max(batch_size, workers))
            yield from map(self._run_model, batched(decoded, batch_size))

    def _decode[Image: ImageLike](self, image: Image) -> tuple[Image, _Result]:
        try:
            return image, np.asarray(self.preprocessing.read(image))
        except ImageReadError as error:
            return image, ImageReadError(str(error))  # The traceback would keep pixels alive.

    def _run_model[Image](
        self, batch: Sequence[tuple[Image, _Result]]
    ) -> list[tuple[Image, _Result]]:
        """Replace each image's pixels with its probabilities, and pass errors through."""
        pixels = [result for _, result in batch if isinstance(result, np.ndarray)]
        rows = iter(self.compute_probabilities(pixels) if pixels else ())
        return [
            (image, next(rows) if isinstance(result, np.ndarray) else result)
            for image, result in batch
        ]


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    workers: int,
    prefetch: int,
    initializer: Callable[[], object] | None = None,
) -> Iterator[R]:
    """Yield `function(item)` in order, with at most `prefetch` items submitted ahead."""
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(workers, initializer=initializer)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= prefetch:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _handle_errors[Image](
    results: Iterable[tuple[Image, _Result]], on_error: ErrorHandler | None
) -> Iterator[tuple[Image, np.ndarray]]:
    for image, result in results:
        if isinstance(result, ImageReadError):
            if on_error is None:
                raise ImageReadError(f"Cannot read {result}")
            on_error(Path(str(image)), result)
        elif np.isnan(result).any():
            raise InputError(f"The model's output for {image} is NaN; its weights are invalid")
        else:
            yield image, result
