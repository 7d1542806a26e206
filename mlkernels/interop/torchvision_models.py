"""The adapter for torchvision classifiers, which have no method that returns their features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from mlkernels.interop.adapter import (
    HeadAdapterMixin,
    HeadLocation,
    InputSize,
    UnsupportedModelError,
)

_BackboneForward = Callable[[Any, Tensor], Tensor]


def _create_forward_until(stop_name: str) -> _BackboneForward:
    """Return a function that runs the children of a model in order, up to `stop_name`."""

    def run_children(model: Any, x: Tensor) -> Tensor:
        for name, child in model.named_children():
            if name == stop_name:
                break
            if name not in ("aux1", "aux2", "AuxLogits"):
                x = child(x)
        return x

    return run_children


_run_until_pooling = _create_forward_until("avgpool")


def _run_features(model: Any, x: Tensor) -> Any:
    return model.features(x)


def _run_densenet(model: Any, x: Tensor) -> Any:
    return model.features(x).relu()


def _run_inception(model: Any, x: Tensor) -> Tensor:
    return _run_until_pooling(model, model._transform_input(x))


def _run_maxvit(model: Any, x: Tensor) -> Tensor:
    x = model.stem(x)
    for block in model.blocks:
        x = block(x)
    return x.flatten(2).transpose(1, 2)  # Its last norm is channels-last.


def encode_vit_tokens(model: Any, x: Tensor) -> Any:
    """Return the tokens [B, 1 + S, C] of a torchvision ViT, with the class token first."""
    patches = model._process_input(x)
    tokens = torch.cat([model.class_token.expand(patches.shape[0], -1, -1), patches], dim=1)
    return model.encoder(tokens)


def _run_vit(model: Any, x: Tensor) -> Any:
    return encode_vit_tokens(model, x)[:, 1:]


_FAMILIES: dict[str, tuple[_BackboneForward, HeadLocation]] = {
    "AlexNet": (_run_features, HeadLocation("classifier")),
    "ConvNeXt": (_run_features, HeadLocation("classifier.2", norm="classifier.0")),
    "DenseNet": (_run_densenet, HeadLocation("classifier")),
    "EfficientNet": (_run_features, HeadLocation("classifier")),
    "GoogLeNet": (_run_inception, HeadLocation("fc")),
    "Inception3": (_run_inception, HeadLocation("fc")),
    "MaxVit": (_run_maxvit, HeadLocation("classifier.5", norm="classifier.2")),
    "MNASNet": (_create_forward_until("classifier"), HeadLocation("classifier")),
    "MobileNetV2": (_run_features, HeadLocation("classifier")),
    "MobileNetV3": (_run_features, HeadLocation("classifier")),
    "RegNet": (_run_until_pooling, HeadLocation("fc")),
    "ResNet": (_run_until_pooling, HeadLocation("fc")),
    "ShuffleNetV2": (_create_forward_until("fc"), HeadLocation("fc")),
    "SqueezeNet": (_run_features, HeadLocation("classifier")),
    "SwinTransformer": (_run_until_pooling, HeadLocation("head")),
    "VGG": (_run_features, HeadLocation("classifier")),
    "VisionTransformer": (_run_vit, HeadLocation("heads")),
}


class TorchvisionAdapter(HeadAdapterMixin):
    """Returns only the head's output, even if the original had auxiliary classifiers."""

    library = "torchvision"
    _family: str

    def __init_subclass__(cls) -> None:
        # `fully_shard` derives a further class from the adapted one, and inherits its family.
        if not issubclass(cls.__bases__[-1], TorchvisionAdapter):
            cls._family = _get_family(cls.__bases__[-1])

    @classmethod
    def locate_head(cls, model: Any) -> HeadLocation:
        family = _get_family(type(model))
        if family not in _FAMILIES:
            names = ", ".join(_FAMILIES)
            raise UnsupportedModelError(model, f"the supported torchvision classifiers are {names}")
        return _FAMILIES[family][1]

    @classmethod
    def get_input_size(cls, model: Any) -> InputSize:
        stem = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
        image_size = getattr(model, "image_size", 224)
        return stem.in_channels, image_size, image_size

    def spatial_features(self, images: Tensor, **options: Any) -> Tensor:
        run_backbone, _ = _FAMILIES[self._family]
        return self._apply_norm(run_backbone(self, images, **options))

    def forward(self, x: Tensor, *, labels: Tensor | None = None, **options: Any) -> Any:
        if isinstance(x, Proxy):  # torch.fx passes proxies for the omitted arguments too.
            return self._call_head(self.spatial_features(x))
        return self._call_head(self.spatial_features(x), labels, **options)


def _get_family(cls: type) -> str:
    """Return the name of the most derived class that defines the forward pass."""
    return next(c.__name__ for c in cls.__mro__ if vars(c).keys() & {"forward", "_forward_impl"})
