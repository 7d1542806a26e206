"""A pretrained model for given class names, without labels. Requires transformers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mlkernels.heads.open_vocabulary.head import OpenVocabularyHead
from mlkernels.interop.model_config import DEFAULT_THRESHOLD
from mlkernels.interop.pretrained import check_class_names
from mlkernels.interop.replace_head import replace_head
from mlkernels.interop.text_encoder import TextEncoder
from mlkernels.interop.transformers_backbone import load_backbone

DEFAULT_BACKBONE = "google/siglip2-base-patch16-224"
SIGLIP_MODEL_TYPES = ("siglip", "siglip2")
_REFERENCE_CLASS_COUNT = 20  # That of VOC, on which the head's offset was chosen.


def from_class_names(
    names: Sequence[str] | Mapping[str, str],
    backbone: str | os.PathLike[str] = DEFAULT_BACKBONE,
    *,
    multi_label: bool = True,
    image_size: int | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """Build an image classifier from class names alone: SigLIP with an `OpenVocabularyHead`.

    Its scores rank images well, but are not calibrated probabilities until it is trained.

    Args:
        names: The N unique class names, or a mapping from each to the description that is embedded
            in its place. An underscore is read as a space.
        backbone: The Hub id or directory of a SigLIP or SigLIP 2 model of fixed resolution.
        multi_label: Whether an image may have any number of classes, or has exactly one.
        image_size: The side length of the input. By default, the backbone's.
        device: The device of the result, on which the names are embedded too.

    Returns:
        A transformers image classifier in eval mode, without the text encoder. It has the
        attributes that `from_pretrained` sets, so `save_pretrained` needs no further argument.

    Raises:
        ValueError: A name is repeated or cannot be embedded, or `backbone` is not a SigLIP model.
    """
    if isinstance(names, str):
        raise TypeError(f"names must be a sequence of strings, got {names!r}")
    class_names = list(names)
    check_class_names(class_names)
    if len(class_names) < (min_count := 1 if multi_label else 2):
        raise ValueError(
            f"multi_label={multi_label} requires at least {min_count} names, got {class_names}"
        )
    descriptions = dict(names) if isinstance(names, Mapping) else {}
    texts = [descriptions.get(name, name) for name in class_names]
    if invalid_texts := [text for text in texts if not isinstance(text, str)]:
        raise TypeError(f"each description must be a string, got {invalid_texts[0]!r}")

    with torch.random.fork_rng(devices=[]):
        model = load_backbone(backbone, image_size)
        head = create_head(texts, backbone, multi_label, device)
        replace_head(model, head=lambda _: head)
    model.class_names = class_names
    # An image has a few classes however many there are, so each one's prior odds fall as 1 / N.
    threshold = max(DEFAULT_THRESHOLD, len(texts) / (len(texts) + _REFERENCE_CLASS_COUNT))
    model.thresholds = [threshold] * len(texts) if multi_label else None
    model.metadata = {
        "task": {"multi_label": multi_label},
        "descriptions": {name: text for name, text in descriptions.items() if text != name},
    }
    model.config.problem_type = "multi_label_classification" if multi_label else None
    return model.to(device)


def create_head(
    texts: Sequence[str],
    text_model: str | os.PathLike[str],
    multi_label: bool,
    device: torch.device | str = "cpu",
) -> OpenVocabularyHead:
    """Return the head of the SigLIP model `text_model`, with one class for each of `texts`."""
    from transformers import AutoConfig

    if (model_type := AutoConfig.from_pretrained(text_model).model_type) not in SIGLIP_MODEL_TYPES:
        raise ValueError(
            f"{text_model} is a {model_type} model; expected SigLIP or SigLIP 2 with its text "
            f"encoder, such as {DEFAULT_BACKBONE}"
        )
    encoder, path = TextEncoder(text_model, device), Path(text_model)
    return OpenVocabularyHead.from_siglip(
        encoder.model,
        encoder.embed_names(texts, lowercase=True),
        use_patches=multi_label,
        text_model=os.fspath(path.resolve() if path.is_dir() else text_model),
    )
