"""Adding classes to a trained model or head."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels.heads.base import Head
from mlkernels.heads.open_vocabulary.head import OpenVocabularyHead, normalize_text_vectors
from mlkernels.interop.adapter import HeadAdapterMixin
from mlkernels.interop.model_config import (
    DEFAULT_THRESHOLD,
    get_class_names,
    get_criteria,
    get_default_class_names,
)
from mlkernels.interop.pretrained import check_class_names
from mlkernels.interop.text_encoder import TextEncoder
from mlkernels.losses.asymmetric import AsymmetricLoss
from mlkernels.utils.validation import check_size

_LOSS_TYPES = (AsymmetricLoss, nn.BCEWithLogitsLoss, nn.CrossEntropyLoss)


def add_classes[Model: nn.Module](
    model_or_head: Model,
    count: int,
    *,
    class_names: Sequence[str] | None = None,
    text_vectors: Tensor | None = None,
) -> Model:
    """Append `count` newly initialized classes, and keep the weights of the existing ones.

    The existing logits are unchanged, except those of C-Tran, whose labels attend to each other.
    The class count, class names and thresholds of a model are extended, and so are the per-class
    weights of its criterion. Parameters are replaced, so create the optimizer afterwards.

    Args:
        model_or_head: A head with an `add_classes` method, or any module that contains one.
        count: The number of classes to add.
        class_names: The names of the added classes, for a model that has class names. The default
            is `LABEL_<index>`.
        text_vectors: `[count, C]`, for an `OpenVocabularyHead`. By default its `text_model` is
            loaded to embed `class_names`.

    Returns:
        `model_or_head`, modified in place.
    """
    check_size("count", count)
    modules = _get_modules_to_head(model_or_head)
    head, old_count = modules[-1], modules[-1].out_features
    adapters = [module for module in modules if isinstance(module, HeadAdapterMixin)]
    named = [module for module in modules if len(get_class_names(module) or ()) == old_count]
    all_names = {
        module: _extend_class_names(get_class_names(module), class_names, old_count, count)
        for module in named or adapters[:1] or modules[:1]
    }
    vectors_by_head = _get_text_vectors(head, count, class_names, text_vectors)

    head.add_classes(count)
    for member, vectors in vectors_by_head.items():
        member.text_vectors.data[old_count:] = vectors
    for adapter in adapters:
        adapter._update_class_count()
    for module, names in all_names.items():
        if names is not None:
            module.class_names = names
    for module in modules:
        thresholds: Any = vars(module).get("thresholds")
        if isinstance(thresholds, Collection) and len(thresholds) == old_count:
            module.thresholds = [*map(float, thresholds), *[DEFAULT_THRESHOLD] * count]
    losses = [module for module in model_or_head.modules() if isinstance(module, _LOSS_TYPES)]
    for criterion in (*get_criteria(model_or_head).values(), *losses):
        for name in ("weight", "pos_weight"):
            weights = getattr(criterion, name, None)
            if isinstance(weights, Tensor) and weights.shape == (old_count,):
                setattr(criterion, name, torch.cat([weights, weights.new_ones(count)]))
    return model_or_head


def _get_text_vectors(
    head: nn.Module, count: int, names: Sequence[str] | None, text_vectors: Tensor | None
) -> dict[OpenVocabularyHead, Tensor]:
    """Return the new unit vectors of each open-vocabulary head in `head`, which may be a blend."""
    members = [module for module in head.modules() if isinstance(module, OpenVocabularyHead)]
    if text_vectors is not None:
        if not members:
            raise TypeError(
                f"text_vectors requires an OpenVocabularyHead, got {type(head).__name__}"
            )
        return {m: normalize_text_vectors(text_vectors, count, m.in_features) for m in members}
    return {
        member: TextEncoder(member.text_model, member.bias.device).embed_names(
            names, lowercase=True
        )
        for member in members
        if member.text_model and names
    }


def _get_modules_to_head(model: nn.Module) -> list[Any]:
    """Return `model`, its one resizable head last, and the modules between them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model_or_head must be an nn.Module, got {type(model).__name__}")
    heads = set(_find_heads(model))
    paths = [path for path, module in model.named_modules() if module in heads]
    if len(paths) > 1:
        raise ValueError(f"model_or_head has {len(paths)} heads, at {paths}; pass one of them")
    names = paths[0].split(".") if paths and paths[0] else []
    modules = [model.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]
    if not _is_resizable(modules[-1]):
        raise TypeError(
            "add_classes requires a FusedMLDecoder, CTranHead, LinearHead, OpenVocabularyHead or "
            f"BlendedHead, or a model with one as its head; got {type(modules[-1]).__name__}"
        )
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in modules):
        raise TypeError("DDP would not average the new parameters; call add_classes before it")
    return modules


def _find_heads(module: Any) -> Iterator[nn.Module]:
    """Yield the outermost heads in `module` that can compute its output."""
    if isinstance(module, HeadAdapterMixin):
        yield from _find_heads(module.get_classifier())
    elif isinstance(module, Head) or _is_resizable(module):
        yield module
    else:
        children = list(module.children())
        if isinstance(module, nn.Sequential):  # Only an activation may follow the head.
            children = [child for child in children if list(child.parameters())][-1:]
        for child in children:
            yield from _find_heads(child)


def _is_resizable(module: nn.Module) -> bool:
    # The method is looked up on the type, because wrappers forward attributes.
    return hasattr(type(module), "add_classes") and hasattr(module, "out_features")


def _extend_class_names(
    old_names: list[str] | None, new_names: Sequence[str] | None, old_count: int, count: int
) -> list[str] | None:
    if old_names is None and new_names is None:
        return None
    default_names = get_default_class_names(old_count + count)
    if new_names is None:
        return [*(old_names or []), *default_names[old_count:]]
    if isinstance(new_names, str) or len(new_names) != count:
        raise ValueError(f"class_names must be a sequence of {count} names, got {new_names!r}")
    old_names = old_names or default_names[:old_count]
    check_class_names([*dict.fromkeys(old_names), *new_names])  # ImageNet itself has duplicates.
    return [*old_names, *new_names]
