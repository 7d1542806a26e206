"""The description of a timm or transformers backbone, from which instances are created."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import timm
from huggingface_hub.errors import LocalEntryNotFoundError
from torch import Tensor, nn

from mlkernels import replace_head
from mlkernels.interop.transformers_backbone import load_backbone
from mlkernels.recipes.errors import InputError
from mlkernels.recipes.images import Preprocessing
from mlkernels.recipes.weights import create_with_weights

_TIMM_HUB_PREFIX = "timm/"


@dataclass(frozen=True)
class Backbone:
    """A timm or transformers model.

    Attributes:
        name: A timm model name, such as `resnet18.a1_in1k`; or the Hub id or directory of a
            transformers model, such as `facebook/dinov2-small`.
        image_size: The side length that images are resized to. By default, the model's own.
        pretrained: Whether timm downloads pretrained weights. Ignored if `weights` is given.
        weights: A checkpoint file that holds every weight of a timm backbone.
        options: Further keyword arguments of the model.
    """

    name: str = "vit_small_patch16_224.augreg_in21k_ft_in1k"
    image_size: int | None = None
    pretrained: bool = True
    weights: Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def create(self) -> nn.Module:
        """Return a new model without a classifier, which maps images to `[B, C]`.

        Raises:
            InputError: The name is unknown, or the weights are unavailable or do not match.
        """
        if self.weights and not Path(self.weights).is_file():
            raise InputError(f"The weights file {self.weights} does not exist")
        is_transformers = _is_transformers_name(self.name)
        if is_transformers and (self.weights or not self.pretrained):
            raise InputError(
                f"The transformers backbone {self.name} always loads its own weights. For other "
                "weights, give their directory as the backbone."
            )
        with convert_loading_errors(f"Cannot create the backbone {self.name}"):
            if is_transformers:
                return cast(nn.Module, load_backbone(self.name, self.image_size, **self.options))
            if self.weights:
                return create_with_weights(self._create_model, self.weights)
            return self._create_model(self.pretrained)

    def extractor(self, pooled: bool = False) -> nn.Module:
        """Return a new model in eval mode that maps images to the input of a head.

        Args:
            pooled: Return pooled features `[B, C]`, not a map `[B, C, h, w]` or tokens `[B, S, C]`.
        """
        return convert_to_extractor(self.create(), pooled)

    def _create_model(self, pretrained: bool, **overlay: Any) -> nn.Module:
        if self.image_size:
            overlay["input_size"] = (3, self.image_size, self.image_size)
        name = self.name.removeprefix(_TIMM_HUB_PREFIX)
        if ":" not in name and not timm.is_model(name):
            raise ValueError(
                "it is neither in timm.list_pretrained(), nor a Hub id such as "
                "facebook/dinov2-small, nor a directory"
            )
        return timm.create_model(
            name, pretrained, pretrained_cfg_overlay=overlay, num_classes=0, **self.options
        )


def _is_transformers_name(name: str) -> bool:
    if timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return False
    return Path(name).is_dir() or ("/" in name and not name.startswith(_TIMM_HUB_PREFIX))


@contextmanager
def convert_loading_errors(context: str) -> Iterator[None]:
    """Convert any error of a model library into an `InputError` that starts with `context`."""
    try:
        yield
    except Exception as error:  # From timm, transformers, the Hub client, safetensors or pickle.
        raise InputError(f"{context}: {_describe_loading_error(error)}") from error


def _describe_loading_error(error: BaseException) -> str:
    """Name an unreachable Hub, which timm and transformers report as a missing file."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, LocalEntryNotFoundError):
            return (
                "the Hugging Face Hub is unreachable, and the model is not in its local cache. "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or load local files."
            )
        cause = cause.__cause__ or cause.__context__
    return str(error)


def convert_to_extractor(model: nn.Module, pooled: bool) -> nn.Module:
    """Change a headless `model` in place into what `Backbone.extractor` returns."""
    return (model if pooled else replace_head(model, head=lambda _: nn.Identity())).eval()


def call_model(model: nn.Module, pixels: Tensor) -> Tensor:
    """Return the head's output for `pixels`, which a transformers model wraps in an object."""
    output = model(pixels)
    return output if isinstance(output, Tensor) else output[0]


def preprocessing_for(model: nn.Module) -> Preprocessing:
    """Return the image size and normalization that a `model` from `Backbone.create` expects."""
    if "pretrained_cfg" not in vars(model) and (preprocessing := vars(model).get("preprocessing")):
        return Preprocessing(**preprocessing)
    config = timm.data.resolve_model_data_config(model)
    return Preprocessing(config["input_size"][1:], config["mean"], config["std"])
