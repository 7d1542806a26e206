"""The similarity to the class names, with a correction that is fitted on the labels."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from mlkernels import BlendedHead, OpenVocabularyHead, replace_head
from mlkernels.interop.from_class_names import SIGLIP_MODEL_TYPES, create_head
from mlkernels.recipes.data import Task
from mlkernels.recipes.evaluation import LogitFile
from mlkernels.recipes.heads.correction import BLOCK_NUMEL, Correction, fit_correction
from mlkernels.recipes.heads.recipe import Recipe
from mlkernels.recipes.heads.registry import register_recipe
from mlkernels.recipes.progress import track_progress

# Names are informative if the logit of a positive image exceeds the mean of its class by this many
# standard deviations, on average.
_MIN_EFFECT_SIZE = 0.5


@register_recipe("open-vocabulary")
@dataclass(frozen=True)
class OpenVocabulary(Recipe):
    """`OpenVocabularyHead` on a SigLIP backbone, whose text encoder embeds the class names."""

    lr = None
    min_tuning_images = 50

    def model(self, backbone: nn.Module, task: Task) -> nn.Module:
        if (text_model := get_text_model(backbone)) is None:
            raise TypeError("the backbone has no text encoder; expected a SigLIP Hub id")
        key = text_model, tuple(task.class_names), task.multi_label
        if key not in self._initial_heads:
            self._initial_heads[key] = create_head(task.class_names, text_model, task.multi_label)
        return replace_head(backbone, head=lambda _: copy.deepcopy(self._initial_heads[key]))

    def fit_head(self, head: Any, examples: Dataset[Any], settings: Any) -> None:
        correction = fit_head_correction(head, examples, settings.batch_size)
        head.rescale_logits(correction.scale, correction.bias)
        head.weight.data.add_(correction.weight.to(head.weight))

    @cached_property
    def _initial_heads(self) -> dict[tuple[Any, ...], OpenVocabularyHead]:
        """Every fold builds a head, and the text encoder is loaded only for the first."""
        return {}


def get_text_model(backbone: Any) -> str | None:
    """Return the Hub id or directory of the text encoder that belongs to `backbone`, or None."""
    config: Any = getattr(backbone, "config", None)
    is_siglip = getattr(config, "model_type", None) in SIGLIP_MODEL_TYPES
    # A fine-tuned `SiglipForImageClassification` checkpoint has no text encoder.
    is_classifier = is_siglip and "Classification" in str(config.architectures)
    return str(config.name_or_path) if is_siglip and not is_classifier else None


def find_open_vocabulary_head(head: nn.Module) -> tuple[OpenVocabularyHead, float] | None:
    """Return the open-vocabulary head in `head`, which may be a blend, and its blend weight."""
    if isinstance(head, BlendedHead):
        for member, weight in ((head.first, 1 - head.weight), (head.second, head.weight)):
            if weight and (found := find_open_vocabulary_head(member)):
                return found[0], weight * found[1]
    return (head, 1.0) if isinstance(head, OpenVocabularyHead) else None


def fit_head_correction(
    head: nn.Module,
    examples: Dataset[Any],
    batch_size: int,
    is_trained: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Correction:
    """Fit a correction of the logits of `head` on the embeddings of its `OpenVocabularyHead`.

    Args:
        head: A module that is or contains that head. It is not changed.
        examples: Pairs of (features, target). The features are read once.
        batch_size: Examples in one forward pass.
        is_trained: For single-label data, as in `fit_correction`.
        offsets: For single-label data, `[N]` to add to the logits in the loss.
    """
    class_count: Any = head.out_features
    with LogitFile(class_count) as logits, LogitFile(class_count) as multi_hot:
        embedding_batches: list[Tensor] = []
        index_batches: list[Tensor] = []
        for batch_logits, embedding, targets in _iter_outputs(head, examples, batch_size):
            logits.append(batch_logits if offsets is None else batch_logits.cpu() + offsets)
            embedding_batches.append(embedding)
            (multi_hot if targets.ndim == 2 else index_batches).append(targets)
        embeddings = torch.cat(embedding_batches)
        if index_batches:
            fitted = fit_correction(logits[:, :], embeddings, torch.cat(index_batches), is_trained)
            if offsets is None:
                return fitted
            return fitted._replace(bias=fitted.bias + (fitted.scale - 1) * offsets)
        # Multi-label classes are independent problems, apart from the shared scale and bias.
        block_count = min(class_count, math.ceil(len(embeddings) * class_count / BLOCK_NUMEL))
        bounds = [class_count * index // block_count for index in range(block_count + 1)]
        blocks = [
            fit_correction(logits[:, start:stop], embeddings, multi_hot[:, start:stop])
            for start, stop in pairwise(bounds)
        ]
        return Correction(*map(torch.cat, zip(*blocks, strict=True)))


def has_informative_names(head: nn.Module, examples: Dataset[Any], batch_size: int) -> bool:
    """Return whether the untrained `head` ranks the positives of a few `examples` above chance."""
    logits, _, targets = map(
        torch.cat, zip(*_iter_outputs(head, examples, batch_size), strict=True)
    )
    logits = logits.cpu() if targets.ndim == 2 else logits.cpu().log_softmax(1)
    z_scores = (logits - logits.mean(0)) / logits.std(0)
    positives = (
        z_scores[targets == 1] if targets.ndim == 2 else z_scores.gather(1, targets[:, None])
    )
    return bool(positives.mean() > _MIN_EFFECT_SIZE)


@torch.no_grad()
def _iter_outputs(
    head: nn.Module, examples: Dataset[Any], batch_size: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the logits `[B, N]`, the image embeddings `[B, C]` and the targets of each batch."""
    member = next(module for module in head.modules() if isinstance(module, OpenVocabularyHead))
    outputs: list[Tensor] = []
    head.eval()
    with member.pool.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        for features, targets in track_progress(DataLoader(examples, batch_size), "Embedding"):
            logits = head(features.to(member.bias.device))
            yield logits, outputs.pop()[:, 0].clone(), targets
