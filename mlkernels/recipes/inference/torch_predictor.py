"""The prediction loop's PyTorch runtime."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlkernels.heads.inference import for_inference
from mlkernels.recipes.backbone import call_model
from mlkernels.recipes.distributed import create_autocast
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.inference.predictor import Predictor, map_in_threads
from mlkernels.utils.torch_private import is_plain_module

if TYPE_CHECKING:
    from mlkernels.recipes.inference.classifier import Classifier

_WORKER_BATCH_SIZE = 4
_MAX_DEFAULT_WORKERS = 16  # More threads would contend for the GIL.


class TorchPredictor(Predictor):
    """Runs a `model` from `[B, 3, H, W]` to logits on its own device, and puts it in eval mode."""

    def __init__(
        self,
        model: nn.Module,
        class_names: Sequence[str],
        multi_label: bool,
        preprocessing: Preprocessing,
        thresholds: Sequence[float],
    ) -> None:
        super().__init__(class_names, multi_label, preprocessing, thresholds)
        self.model = model.eval()
        parameter = next(model.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype
        # Custom code and hooks may call `view` on a feature map, or not be thread-safe.
        self._has_custom_code = any(
            type(module).__module__.partition(".")[0] not in ("mlkernels", "timm", "torch")
            or not is_plain_module(module, (type(module),))
            for module in model.modules()
        )
        is_concurrent = self.device.type == "cpu" and not self._has_custom_code
        self.worker_batch_size = _WORKER_BATCH_SIZE if is_concurrent else None

    @classmethod
    def from_classifier(cls, classifier: "Classifier") -> Self:
        """Return a predictor that shares the model of `classifier`."""
        return cls(
            classifier.model,
            classifier.class_names,
            classifier.task.multi_label,
            classifier.preprocessing,
            classifier.get_thresholds(),
        )

    @torch.no_grad()
    def compute_probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        pixels = self._normalize(self._copy_to_device(images))
        with create_autocast(self.device) if self.dtype == torch.float32 else nullcontext():
            logits = call_model(self.model, pixels).float()
        return (logits.sigmoid() if self.multi_label else logits.softmax(1)).cpu().numpy()

    def get_default_worker_count(self) -> int:
        if self.device.type != "cpu":
            return min(super().get_default_worker_count(), _MAX_DEFAULT_WORKERS)
        thread_count = torch.get_num_threads()
        return thread_count // math.ceil(thread_count / _MAX_DEFAULT_WORKERS)

    def map_model_calls[T, R](
        self, function: Callable[[T], R], items: Iterable[T], workers: int, prefetch: int
    ) -> Iterator[R]:
        """Divide torch's threads among the workers. The calling thread keeps its own count."""
        thread_count = torch.get_num_threads()

        def initialize_worker() -> None:
            torch.get_num_threads()  # A thread's first call resets its count to the default.
            torch.set_num_threads(max(1, thread_count // workers))

        try:
            yield from map_in_threads(function, items, workers, prefetch, initialize_worker)
        finally:
            torch.set_num_threads(thread_count)  # The workers also set the default of new threads.

    def _copy_to_device(self, images: Sequence[np.ndarray]) -> Tensor:
        """Return uint8 `[B, H, W, 3]`: a quarter of the bytes of float32."""
        is_cuda = self.device.type == "cuda"
        shape = len(images), *images[0].shape
        batch = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        np.stack(images, out=batch.numpy())
        return batch.to(self.device, non_blocking=is_cuda)

    def _normalize(self, images: Tensor) -> Tensor:
        """`Preprocessing.normalize` on the device, in the faster channels-last format."""
        statistics = [self.preprocessing.mean, self.preprocessing.std]
        mean, std = torch.tensor(statistics, dtype=torch.float32).to(self.device, non_blocking=True)
        pixels = images.float().div_(255).sub_(mean).div_(std).permute(0, 3, 1, 2).to(self.dtype)
        return pixels.contiguous() if self._has_custom_code else pixels


def prepare_for_inference(model: nn.Module) -> nn.Module:
    """Return `for_inference(model)`, or `model` itself if it has no head of this library."""
    if any(hasattr(type(module), "for_inference") for module in model.modules()):
        return for_inference(model)
    return model
