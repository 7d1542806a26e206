"""A trained model with its class names, preprocessing and thresholds."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.interop.pretrained import (
    ModuleFactory,
    from_pretrained,
    load_config,
    save_pretrained,
)
from mlkernels.interop.storage import CONFIG_NAME, ModelSource
from mlkernels.recipes.backbone import Backbone
from mlkernels.recipes.data import Task
from mlkernels.recipes.errors import InputError, format_list
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.images.preprocessing import ImageLike
from mlkernels.recipes.inference.directories import validate_model_directory
from mlkernels.recipes.inference.model_card import write_model_card
from mlkernels.recipes.inference.predictor import DEFAULT_BATCH_SIZE, ErrorHandler, Prediction
from mlkernels.recipes.inference.torch_predictor import TorchPredictor
from mlkernels.utils.validation import check_probability

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Classifier:
    """A model from images to logits, with everything that inference needs.

    Attributes:
        model: Maps `[B, 3, H, W]` to logits `[B, N]`.
        task: The class names, and whether an image may have several labels.
        preprocessing: Converts an image to the model's input.
        thresholds: Each class's decision threshold, a probability, in a multi-label model. None
            means 0.5.
        metadata: JSON data that is saved with the model.
    """

    model: nn.Module
    task: Task
    preprocessing: Preprocessing
    thresholds: Sequence[float] | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Return a view of a `model` from `mlkernels.from_pretrained`, which it does not copy."""
        names, metadata = model.class_names, dict(model.metadata or {})
        # Only a multi-label model has thresholds.
        task = metadata.pop("task", model.thresholds and {"multi_label": True})
        if not (names and task and model.preprocessing):
            raise ValueError(
                "it lacks class names, preprocessing or the label type. Save it with "
                "Classifier(model, task, preprocessing).save(directory)"
            )
        # `add_classes` does not extend the counts.
        counts = [*task.get("class_counts", []), *[0] * len(names)][: len(names)]
        task, preprocessing = Task(names, counts, task["multi_label"]), model.preprocessing
        return cls(
            model, task, Preprocessing.from_config(preprocessing), model.thresholds, metadata
        )

    @property
    def training_summary(self) -> Mapping[str, Any]:
        """The blend weights, learning rates, calibration and metrics of the training run."""
        return dict(self.metadata.get("training", {}))

    @property
    def class_names(self) -> Sequence[str]:
        """The name of each logit."""
        return self.task.class_names

    def get_thresholds(self) -> list[float]:
        """Return the decision threshold of each class of a multi-label model."""
        return list(self.thresholds or [DEFAULT_THRESHOLD] * self.task.num_classes)

    def with_thresholds(self, thresholds: Sequence[float] | Mapping[str, float]) -> Self:
        """Return this classifier with other thresholds: one for each class, or some by name."""
        if not self.task.multi_label:
            raise InputError("thresholds need a multi-label model")
        if isinstance(thresholds, Mapping):
            by_name = dict(zip(self.class_names, self.get_thresholds(), strict=True))
            if unknown_names := [name for name in thresholds if name not in by_name]:
                raise InputError(f"The model has no class {format_list(unknown_names)}")
            thresholds = list((by_name | dict(thresholds)).values())
        values = list(map(float, thresholds))
        if len(values) != self.task.num_classes:
            raise InputError(f"Got {len(values)} thresholds, expected {self.task.num_classes}")
        for value in values:
            check_probability("thresholds", value)
        return replace(self, thresholds=values)

    def pixels(self, image: ImageLike) -> Tensor:
        """Return the model's input `[3, H, W]`, on its device, for a path or a PIL `image`."""
        pixels = self.preprocessing(self.preprocessing.read(image))
        return pixels.to(next(self.model.parameters()).device)

    def predict(
        self, images: ImageLike | Sequence[ImageLike], batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Tensor:
        """Compute class probabilities, in the order of `class_names`.

        Args:
            images: A path or a PIL image, or a sequence of `n` of them.
            batch_size: The most images in one forward pass.

        Returns:
            `[n, N]` on the CPU, or `[N]` for a single image.
        """
        if isinstance(images, ImageLike):
            return self.predict([images])[0]
        predictor = TorchPredictor.from_classifier(self)
        batches = predictor.iter_probabilities(images, batch_size=batch_size)
        empty = torch.empty(0, self.task.num_classes)
        return torch.cat([empty, *(torch.from_numpy(rows) for _, rows in batches)])

    def tag(
        self,
        paths: Iterable[Path | str],
        *,
        threshold: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        workers: int | None = None,
        on_error: ErrorHandler | None = None,
    ) -> Iterator[Prediction]:
        """Predict the labels of image files lazily, in order and in constant memory.

        Args:
            paths: Any iterable of image files, an infinite one included.
            threshold: One probability for all classes of a multi-label model, instead of
                `thresholds`.
            batch_size: The most images in one forward pass.
            workers: Threads that decode images, and on the CPU also run the model. By default, one
                for each CPU, up to 16.
            on_error: Called as `on_error(path, error)` for an unreadable file, which is then
                skipped. By default such a file raises `InputError`.

        Returns:
            An iterator with one `Prediction` for each readable file.
        """
        return TorchPredictor.from_classifier(self).tag(
            paths, threshold=threshold, batch_size=batch_size, workers=workers, on_error=on_error
        )

    def save(self, folder: Path | str, *, overwrite: bool = False) -> None:
        """Write a directory that `load_classifier` and `mlkernels.from_pretrained` read.

        It gets a model card too, unless its README.md has been edited.

        Args:
            folder: The directory to create.
            overwrite: Replace a model that is saved there. Otherwise that is an error.
        """
        directory = Path(folder)
        validate_model_directory(directory, overwrite)
        for export_path in directory.glob("*.onnx"):
            logger.warning("%s is the previous model's export", export_path)
        save_pretrained(
            self.model,
            directory,
            class_names=self.class_names,
            preprocessing=asdict(self.preprocessing),
            thresholds=self.thresholds,
            metadata={**self.metadata, "task": asdict(self.task)},
            overwrite=overwrite,
        )
        write_model_card(directory)


def load_classifier(
    folder: Path | str, device: torch.device | str = "cpu", *, head: ModuleFactory | None = None
) -> Classifier:
    """Load a model from `mlkernels train`, `mlkernels compare` or `Classifier.save`.

    Args:
        folder: The model's directory, or a Hugging Face Hub id as a string. Nothing outside a
            directory is read.
        device: The device to move the model to.
        head: For a head with custom code, its class or a function, as in `from_pretrained`.

    Returns:
        The classifier, in eval mode.

    Raises:
        InputError: A file is missing or invalid.
    """
    path = Path(folder, CONFIG_NAME)
    is_hub_id = isinstance(folder, str) and not Path(folder).parent.exists()
    if not (is_hub_id or path.is_file()):
        raise InputError(
            f"{path} does not exist. Give the --out of `mlkernels train`, or one head's directory "
            "of a comparison, such as RUN/ml-decoder."
        )
    try:
        return Classifier.from_model(_load_model(folder, head).to(device).eval())
    except KeyError as error:
        raise InputError(f"{path} lacks the key {error}") from error
    except (OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"Cannot load {folder}: {error}") from error


def _load_model(source: Path | str, head: ModuleFactory | None) -> Any:
    if (document := ModelSource(source).config).get("format") == 1:
        from mlkernels.recipes.inference.format_1 import load_format_1  # Imports every recipe.

        return load_format_1(Path(source), document)
    config, create_backbone = load_config(source), None
    if (config.head or {}).get("type") == "YOLOS":
        raise ValueError("it is a YOLOS detector; load it with mlkernels.from_pretrained")
    if config.backbone["library"] is None:
        raise ValueError("it is a head without a backbone; load it with mlkernels.from_pretrained")
    if config.backbone.get("custom") and "backbone" in config.metadata:
        create_backbone = Backbone(pretrained=False, **config.metadata["backbone"]).create
    return from_pretrained(source, head=head, backbone=create_backbone)
