"""Loading a pretrained transformers model as a backbone, with its preprocessing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels.utils.validation import check_size

_CLASSIFIER_PREFIXES = ("classifier.", "fc.", "head.")
_SAMPLE_SIZE = 32
_SAMPLE_COLORS = ((0, 0, 0), (255, 255, 255), (255, 102, 0))


def load_backbone(
    name: str | os.PathLike[str], image_size: int | None = None, **options: Any
) -> Any:
    """Load a `...ForImageClassification` model without its classifier.

    Args:
        name: A Hugging Face Hub id, or a directory.
        image_size: The side length of the input. By default, that of the image processor.
        **options: Fields of the model's config.

    Returns:
        The model in float32 and eval mode. Its logits are the pooled features `[B, C]`, and its
        `preprocessing` attribute has the input's `"size"`, `"mean"` and `"std"`.

    Raises:
        ValueError: The checkpoint lacks weights, or the model does not take normalized RGB images
            of this size.
    """
    import transformers

    if image_size is not None:
        check_size("image_size", image_size)
    model_class = transformers.AutoModelForImageClassification
    model = load_weights(model_class, name, _CLASSIFIER_PREFIXES, **options)
    preprocessing = _measure_preprocessing(name)
    if image_size is not None:
        preprocessing["size"] = [image_size, image_size]
    model = _resize_model(model, *preprocessing["size"])
    for path, module in list(model.named_modules()):  # SigLIP fails with `num_labels=0`.
        if isinstance(module, nn.Linear) and f"{path}.".startswith(_CLASSIFIER_PREFIXES):
            model.set_submodule(path, nn.Identity())
    model.preprocessing = preprocessing
    if not os.path.isdir(name):  # It is saved with the config, for the model card.
        model.config.pretrained_source = {"name": name, "license": _fetch_license(str(name))}
    return model.eval()


def load_weights(
    model_class: Any, name: str | os.PathLike[str], unused_prefixes: tuple[str, ...], **options: Any
) -> Any:
    """Return `model_class.from_pretrained(name, **options)` in float32.

    Raises:
        ValueError: The checkpoint lacks a weight outside `unused_prefixes`.
    """
    with silence_transformers():  # It would list each weight of the omitted encoder or classifier.
        model, report = model_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
    missing_keys = sorted(
        key for key in report["missing_keys"] if not key.startswith(unused_prefixes)
    )
    if missing_keys:
        raise ValueError(
            f"{name} lacks {len(missing_keys)} weights of {type(model).__name__}, such as "
            f"{missing_keys[0]}"
        )
    return model


def _fetch_license(hub_id: str) -> str | None:
    from huggingface_hub import ModelCard

    try:
        license_name = ModelCard.load(hub_id, ignore_metadata_errors=True).data.get("license")
    except Exception:  # The card is optional. The Hub client and YAML raise many types.
        return None
    return license_name if isinstance(license_name, str) else None


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the warnings and progress bars of transformers."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(
        lambda create_bar, args, options: create_bar(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_hook)


def _measure_preprocessing(name: str | os.PathLike[str]) -> dict[str, Any]:
    """Run the image processor on uniform images, since each family has its own config fields."""
    from PIL import Image
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    images = [Image.new("RGB", (_SAMPLE_SIZE, _SAMPLE_SIZE), color) for color in _SAMPLE_COLORS]
    pixels = processor(images=images, return_tensors="pt")["pixel_values"]
    if pixels.ndim != 4:
        raise ValueError(
            f"{name} takes flattened patches; expected a model that takes images [B, 3, H, W], "
            "such as a SigLIP 2 checkpoint of fixed resolution"
        )
    height, width = pixels.shape[2:]
    black, white, color = pixels[:, :, height // 2, width // 2].double()
    std = 1 / (white - black)
    mean = -black * std
    if not torch.allclose(255 * (color * std + mean), mean.new_tensor(_SAMPLE_COLORS[2]), atol=0.1):
        raise ValueError(f"the image processor of {name} is not a normalization of RGB channels")
    mean, std = (values.round(decimals=6).tolist() for values in (mean, std))
    return {"size": [height, width], "mean": mean, "std": std}


def _resize_model(model: Any, height: int, width: int) -> Any:
    """Return `model` with the input size in its config, and its position embeddings resampled."""
    config = deepcopy(model.config)
    vision_config = getattr(config, "vision_config", config)
    old_size = getattr(vision_config, "image_size", height)
    if not isinstance(old_size, int) or old_size == height or height != width:
        return model
    vision_config.image_size = height
    resized, state = type(model)(config), model.state_dict()
    for key, tensor in resized.state_dict().items():
        if tensor.shape == state[key].shape:
            continue
        if "position_embedding" not in key or not hasattr(vision_config, "patch_size"):
            raise ValueError(f"image_size must be {old_size} for this model, got {height}")
        grid_sizes = (size // vision_config.patch_size for size in (old_size, height))
        state[key] = _resample_positions(state[key], *grid_sizes).reshape_as(tensor)
    resized.load_state_dict(state)
    return resized


def _resample_positions(table: Tensor, old_grid_size: int, new_grid_size: int) -> Tensor:
    from timm.layers import resample_abs_pos_embed

    return resample_abs_pos_embed(
        table.reshape(1, *table.shape[-2:]),
        new_size=[new_grid_size] * 2,
        old_size=[old_grid_size] * 2,
        num_prefix_tokens=table.shape[-2] - old_grid_size**2,
        antialias=False,  # As in transformers' `interpolate_pos_encoding`.
    )
