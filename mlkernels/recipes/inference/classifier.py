"""A trained model with its class names, preprocessing and thresholds."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.recipes.backbone import Backbone, call_model
from mlkernels.recipes.data import Task
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import Preprocessing, convert_to_rgb, read_image
from mlkernels.recipes.recipe import Recipe
from mlkernels.recipes.training import Settings
from mlkernels.recipes.training.loop import get_device
from mlkernels.recipes.training.settings import get_default_worker_count
from mlkernels.utils.validation import check_probability, check_size

ImageLike = Path | str | Image.Image
ErrorHandler = Callable[[Path, Exception], None]


class Prediction(NamedTuple):
    """The result of `Classifier.tag` for one image.

    Attributes:
        path: The image file.
        labels: The predicted class names, most probable first. A single-label model gives one.
        scores: The probability of every class, by name.
    """

    path: Path
    labels: list[str]
    scores: dict[str, float]


@dataclass(frozen=True)
class Classifier:
    """A model from images to logits, with everything that inference needs.

    Attributes:
        model: Maps `[B, 3, H, W]` to logits `[B, N]`.
        task: The class names, and whether an image may have several labels.
        preprocessing: Converts an image to the model's input.
        backbone: The backbone's description, if known.
        recipe: The recipe that built the model; None for a blend of heads.
        thresholds: Each class's decision threshold, a probability, in a multi-label model. None
            means 0.5.
        training_summary: JSON data about the run that produced the model.
    """

    model: nn.Module
    task: Task
    preprocessing: Preprocessing
    backbone: Backbone | None = None
    recipe: Recipe | None = None
    thresholds: Sequence[float] | None = None
    training_summary: Mapping[str, Any] = field(default_factory=dict)

    @property
    def class_names(self) -> Sequence[str]:
        """The name of each logit."""
        return self.task.class_names

    def get_thresholds(self) -> list[float]:
        """Return the decision threshold of each class of a multi-label model."""
        return list(self.thresholds or [DEFAULT_THRESHOLD] * self.task.num_classes)

    def pixels(self, image: ImageLike) -> Tensor:
        """Return the model's input `[3, H, W]`, on its device, for a path or a PIL `image`."""
        return self._preprocess(image).to(get_device(self.model))

    def predict(
        self, images: ImageLike | Sequence[ImageLike], batch_size: int = Settings.batch_size
    ) -> Tensor:
        """Compute class probabilities, in the order of `class_names`.

        Args:
            images: A path or a PIL image, or a sequence of `n` of them.
            batch_size: Images in one forward pass.

        Returns:
            `[n, N]` on the CPU, or `[N]` for a single image.
        """
        if isinstance(images, ImageLike):
            return self.predict([images])[0]
        batches = batched(map(self._preprocess, images), batch_size)
        empty = torch.empty(0, self.task.num_classes)
        return torch.cat([empty, *map(self._compute_probabilities, batches)])

    def tag(
        self,
        paths: Iterable[Path | str],
        *,
        threshold: float | None = None,
        batch_size: int = Settings.batch_size,
        workers: int | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[Prediction]:
        """Predict the labels of image files lazily, in order and in constant memory.

        Args:
            paths: Any iterable of image files, an infinite one included.
            threshold: One probability for all classes of a multi-label model, instead of
                `thresholds`.
            batch_size: Images in one forward pass.
            workers: Threads that decode images. By default, one for each CPU, up to 8.
            on_error: Called as `on_error(path, error)` for an unreadable file, which is then
                skipped. By default such a file raises `InputError`.

        Returns:
            An iterator with one `Prediction` for each readable file.
        """
        if isinstance(paths, str | os.PathLike):
            raise TypeError(f"paths must be an iterable of files, got the single path {paths!r}")
        workers = get_default_worker_count() if workers is None else workers
        check_size("batch_size", batch_size)
        check_size("workers", workers)
        thresholds = torch.tensor(self.get_thresholds())
        if threshold is not None:
            if not self.task.multi_label:
                raise InputError(f"threshold={threshold} needs a multi-label model")
            check_probability("threshold", threshold)
            thresholds.fill_(threshold)
        images = self._decode_files(map(Path, paths), 2 * batch_size, workers, on_error)
        batches = batched(images, batch_size)
        return (result for batch in batches for result in self._tag_batch(batch, thresholds))

    def save(self, folder: Path | str, *, overwrite: bool = False) -> None:
        """Write a directory that `load_classifier` and `mlkernels.from_pretrained` read.

        Args:
            folder: The directory to create.
            overwrite: Replace a model that is saved there. Otherwise that is an error.
        """
        from mlkernels.recipes.inference.serialization import save_classifier

        save_classifier(self, Path(folder), overwrite)

    def _preprocess(self, image: ImageLike) -> Tensor:
        rgb = convert_to_rgb(image) if isinstance(image, Image.Image) else read_image(image)
        return self.preprocessing(rgb)

    @cached_property
    def _supports_channels_last(self) -> bool:
        """False with custom modules, which may call `view` on a feature map."""
        packages = {type(module).__module__.partition(".")[0] for module in self.model.modules()}
        return packages <= {"mlkernels", "timm", "torch"}

    @torch.no_grad()
    def _compute_probabilities(self, pixels: Sequence[Tensor]) -> Tensor:
        batch = torch.stack(tuple(pixels)).to(next(self.model.parameters()))
        if self._supports_channels_last:  # Faster convolutions, which offsets decoding.
            batch = batch.contiguous(memory_format=torch.channels_last)
        logits = call_model(self.model.eval(), batch).float()
        return (logits.sigmoid() if self.task.multi_label else logits.softmax(1)).cpu()

    def _decode_files(
        self, paths: Iterator[Path], prefetch: int, workers: int, on_error: ErrorHandler | None
    ) -> Iterator[tuple[Path, Tensor]]:
        """Yield (path, pixels) in order, with at most `prefetch` files decoded ahead."""
        pending: deque[tuple[Path, Future[Tensor]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            while True:
                for path in islice(paths, prefetch - len(pending)):
                    pending.append((path, pool.submit(self._preprocess, path)))
                if not pending:
                    return
                path, future = pending.popleft()
                try:
                    pixels = future.result()
                except Exception as error:  # Pillow's decoders raise many types.
                    if on_error is None:
                        raise InputError(f"Cannot read {path}: {error}") from error
                    on_error(path, error)
                else:
                    yield path, pixels

    def _tag_batch(
        self, batch: Sequence[tuple[Path, Tensor]], thresholds: Tensor
    ) -> Iterator[Prediction]:
        paths, pixels = zip(*batch, strict=True)
        for path, row in zip(paths, self._compute_probabilities(pixels), strict=True):
            if row.isnan().any():
                raise InputError(f"The model's output for {path} is NaN; its weights are invalid")
            scores = dict(zip(self.class_names, row.tolist(), strict=True))
            indices = (row >= thresholds).nonzero() if self.task.multi_label else row.argmax()
            labels = [self.class_names[index] for index in indices.flatten().tolist()]
            yield Prediction(path, sorted(labels, key=scores.__getitem__, reverse=True), scores)
