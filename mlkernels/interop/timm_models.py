"""The adapters for timm classifiers."""

from collections.abc import Set
from typing import Any, NoReturn, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from mlkernels.interop.adapter import (
    HeadAdapterMixin,
    HeadLocation,
    InputSize,
    UnsupportedModelError,
    get_channel_count,
    get_keyword_names,
)
from mlkernels.interop.backbone_config import TIMM_CONFIG_KEY
from mlkernels.interop.model_config import describe_model

# Their `forward_features` returns only class tokens or several tensors, or ends in blocks that
# update only the class token. `forward_intermediates` returns their last map.
_USES_INTERMEDIATES = frozenset(
    {
        "Cait",
        "CoaT",
        "EfficientViM",
        "InceptionV3",
        "PoolingVisionTransformer",
        "VOLO",
        "Xcit",
    }
)
# In other models, `norm` runs inside `forward_features`.
_NORM_AFTER_POOLING = frozenset(
    {"DeepseekVitClassifier", "Gemma4VitClassifier", "Qwen3VitClassifier"}
)


def _inherits_from(cls: type, names: Set[str]) -> bool:
    return any(base.__name__ in names for base in cls.__mro__)


class TimmAdapter(HeadAdapterMixin):
    """`forward` remains the composition of `forward_features` and `forward_head`."""

    library = "timm"
    main_input_name = "pixel_values"  # For the transformers Trainer.
    _uses_intermediates: bool

    def __init_subclass__(cls) -> None:
        cls._uses_intermediates = _inherits_from(cls, _USES_INTERMEDIATES)

    @classmethod
    def select_mixin(cls, model: Any) -> type[HeadAdapterMixin]:
        takes_patches = "patch_valid" in get_keyword_names(model.forward)
        return NaFlexAdapter if takes_patches else TimmAdapter

    @classmethod
    def locate_head(cls, model: Any) -> HeadLocation:
        if _inherits_from(type(model), {"CrossVit"}):
            raise UnsupportedModelError(
                model, "its two branches differ in channel count and share only class tokens"
            )
        return HeadLocation(
            _get_classifier_path(model),
            _get_norm_path(model),
            get_keyword_names(model.forward_features),
            _get_dropout_probability(model),
        )

    @classmethod
    def get_input_size(cls, model: Any) -> InputSize:
        channels, *size = getattr(model, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
        # `pretrained_cfg` does not reflect `create_model(..., img_size=...)`.
        size = getattr(model, "_model_args", {}).get("img_size") or size
        for module in (model, getattr(model, "patch_embed", None)):
            size = getattr(module, "img_size", None) or size
        height, width = (size, size) if isinstance(size, int) else size
        return getattr(model, "in_chans", channels), height, width

    @classmethod
    def apply_mixin(cls, model: Any, location: HeadLocation) -> Self:
        if hasattr(model, "_model_args"):
            # `save_for_hf` writes these arguments. transformers' TimmWrapper passes them to the
            # constructor, which rejects this one instead of building a linear classifier.
            model._model_args = model._model_args | {
                TIMM_CONFIG_KEY: "use mlkernels.from_pretrained"
            }
        adapter = super().apply_mixin(model, location)
        if "pretrained_cfg" in vars(model):
            adapter.pretrained_cfg = vars(model)["pretrained_cfg"]
        return adapter

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """timm's metadata, with a current description of this model under "mlkernels".

        `save_for_hf` writes this dictionary. `from_pretrained` reads the description, and
        `timm.create_model` rejects its key instead of building a linear classifier.
        """
        if "pretrained_cfg" not in vars(self):
            raise AttributeError("pretrained_cfg")
        config: dict[str, Any] = vars(self)["pretrained_cfg"]
        config[TIMM_CONFIG_KEY] = describe_model(self).to_dict()
        return config

    @pretrained_cfg.setter
    def pretrained_cfg(self, config: dict[str, Any]) -> None:
        vars(self)["pretrained_cfg"] = dict(config)  # The getter modifies it.

    def forward_features(self, x: Tensor, *args: Any, **options: Any) -> Any:
        if self._uses_intermediates:
            return super().forward_intermediates(  # type: ignore[misc]
                x, indices=1, norm=True, intermediates_only=True
            )[0]
        return super().forward_features(x, *args, **options)  # type: ignore[misc]

    def forward_head(self, x: Tensor, pre_logits: bool = False, **options: Any) -> Any:
        features = _convert_features(
            self._apply_norm(x),
            getattr(self, "num_prefix_tokens", 0),
            getattr(self, "output_fmt", None) == "NHWC",
            self._location.dropout if self.training else 0.0,
        )
        return features if pre_logits else self._call_head(features, **options)

    def spatial_features(self, images: Tensor, **options: Any) -> Tensor:
        output = self.forward_features(images, **options)
        features: Tensor = self.forward_head(output, pre_logits=True)
        return features

    def forward(
        self,
        x: Any = None,
        *args: Any,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if isinstance(x, Proxy):  # torch.fx passes proxies for the omitted arguments too.
            return self.forward_head(self.forward_features(cast(Tensor, x)))
        backbone_options, head_options = self._split_options(options)
        output = self.forward_features(_select_images(x, pixel_values), *args, **backbone_options)
        return self.forward_head(output, labels=labels, **head_options)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Set activation checkpointing in the backbone and in the head."""
        super().set_grad_checkpointing(enable)  # type: ignore[misc]
        self._set_head_checkpointing(enable)

    def reset_classifier(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "reset_classifier would apply a linear layer to features that are no longer pooled; "
            "call replace_head(model, num_classes) again instead"
        )

    def _install_head(self, head: nn.Module) -> None:
        super()._install_head(head)
        self.head_hidden_size = get_channel_count(self._feature_shape)


class NaFlexAdapter(TimmAdapter):
    """Also takes padded batches of patches, and passes their padding mask to the head."""

    def forward_head(  # type: ignore[override]
        self,
        patches: Any,
        pre_logits: bool = False,
        patch_valid: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if isinstance(patches, dict):  # The result of `NaFlexVit.forward_features`.
            patches, patch_valid = patches["patches"], patches["patch_valid"]
        if not pre_logits:
            self._add_padding_mask(options, patch_valid)
        return super().forward_head(patches, pre_logits, **options)

    def forward(  # type: ignore[override]
        self,
        x: Any = None,
        patch_coord: Tensor | None = None,
        patch_valid: Tensor | None = None,
        *,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if isinstance(x, Proxy):
            return self.forward_head(self.forward_features(cast(Tensor, x)))
        x = _select_images(x, pixel_values)
        options |= {"patch_coord": patch_coord, "patch_valid": patch_valid}
        if isinstance(x, dict):
            options |= {name: x[name] for name in self._location.backbone_options if name in x}
            x = x["patches"]
        backbone_options, head_options = self._split_options(options)
        patch_coord, patch_valid = options["patch_coord"], options["patch_valid"]
        if patch_coord is not None and hasattr(self, "encoder_pool"):  # Gemma 4
            if self.encoder_pool == "soft":
                raise TypeError(
                    "with encoder_pool='soft' the model takes only images [B, C, H, W], because "
                    "its encoder does not return the padding mask of the pooled tokens"
                )
            if patch_valid is None:
                patch_valid = (patch_coord != -1).any(dim=-1)
        output = self.forward_features(x, **backbone_options)
        return self.forward_head(output, patch_valid=patch_valid, labels=labels, **head_options)


def _select_images(x: Any, pixel_values: Tensor | None) -> Any:
    """Return the input, which timm names `x` and the transformers Trainer `pixel_values`."""
    if (x is None) == (pixel_values is None):
        actual = "neither" if x is None else "both"
        raise TypeError(f"pass the images either as x or as pixel_values, got {actual}")
    return pixel_values if x is None else x


@torch.fx.wrap
def _convert_features(
    x: Tensor, prefix_token_count: int, is_channels_last: bool, dropout_p: float
) -> Tensor:
    """Return patch tokens [B, S, C] or a map [B, C, h, w].

    Dropout zeroes whole channels, which equals the original dropout after mean pooling.
    """
    if x.ndim == 3:
        x = x[:, prefix_token_count:]
        return F.dropout1d(x.mT, dropout_p).mT if dropout_p else x
    if is_channels_last:
        x = x.permute(0, 3, 1, 2)
    return F.dropout2d(x, dropout_p) if dropout_p else x


def _get_classifier_path(model: Any) -> str:
    classifier = model.get_classifier() if hasattr(model, "get_classifier") else None
    if isinstance(classifier, tuple):  # Distilled models have two.
        classifier = classifier[0]
    for path, module in model.named_modules():
        if module is classifier:
            return str(path)
    raise UnsupportedModelError(
        model,
        "it has no classifier. Create the model without features_only, "
        "or call a head on its features.",
    )


def _get_norm_path(model: Any) -> str | None:
    """Return the path of the norm that directly follows pooling, if it is position-wise."""
    modules = dict(model.named_modules())
    has_final_norm = _inherits_from(type(model), _NORM_AFTER_POOLING)
    for path in ["norm"] if has_final_norm else ["fc_norm", "head.norm"]:
        norm = modules.get(path)
        weight = getattr(norm, "weight", None)
        has_matching_size = weight is None or weight.numel() == model.num_features
        if has_matching_size and any(
            name in type(norm).__name__ for name in ("LayerNorm", "RmsNorm", "RMSNorm")
        ):
            return path
    return None


def _get_dropout_probability(model: Any) -> float:
    """Return `drop_rate`, which a timm model holds in a dropout module or in an attribute."""
    modules = dict(model.named_modules())
    for path in ("head_drop", "head.drop", "head.dropout"):
        if isinstance(modules.get(path), nn.Dropout):
            return float(modules[path].p)
    default = getattr(model, "_model_args", {}).get("drop_rate", 0.0)
    return float(getattr(model, "drop_rate", default) or 0.0)
