"""The adapters for the `...ForImageClassification` models of transformers."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mlkernels.interop.adapter import (
    HeadAdapterMixin,
    HeadLocation,
    InputSize,
    UnsupportedModelError,
    get_keyword_names,
)
from mlkernels.interop.model_config import describe_model, get_default_class_names
from mlkernels.interop.storage import CONFIG_NAME, format_config
from mlkernels.interop.timm_models import TimmAdapter
from mlkernels.losses.asymmetric import AsymmetricLoss


class _Family(NamedTuple):
    """The module paths and the token layout of one `model_type`."""

    backbone: str
    prefix_token_count: int = 0
    """The tokens before the patches, excluding registers."""
    norm: str | None = None
    """The norm between the backbone and the classifier, if the model has one."""
    classifier: str = "classifier"
    stem: str | None = None
    """A module that runs before `backbone`."""
    has_channels_first_norm: bool = False


_FAMILIES = {
    "beit": _Family("beit", 1, "beit.pooler.layernorm"),
    "bit": _Family("bit"),
    "clip": _Family("vision_model", 1, "vision_model.post_layernorm"),
    "convnext": _Family("convnext", norm="convnext.layernorm"),
    "convnextv2": _Family("convnextv2", norm="convnextv2.layernorm"),
    "cvt": _Family("cvt", norm="layernorm"),
    "data2vec-vision": _Family("data2vec_vision", 1, "data2vec_vision.pooler.layernorm"),
    "deit": _Family("deit", 2),
    "dinov2": _Family("dinov2", 1),
    "dinov2_with_registers": _Family("dinov2_with_registers", 1),
    "donut-swin": _Family("donut"),
    "efficientnet": _Family("efficientnet"),
    "focalnet": _Family("focalnet"),
    "hgnet_v2": _Family("encoder", classifier="fc", stem="embedder"),
    "hiera": _Family("hiera", norm="hiera.pooler.layernorm"),
    "ijepa": _Family("ijepa"),
    "levit": _Family("levit"),
    "metaclip_2": _Family("vision_model", 1, "vision_model.post_layernorm"),
    "mobilenet_v1": _Family("mobilenet_v1"),
    "mobilenet_v2": _Family("mobilenet_v2"),
    "mobilevit": _Family("mobilevit"),
    "mobilevitv2": _Family("mobilevitv2"),
    "poolformer": _Family("poolformer", norm="norm", has_channels_first_norm=True),
    "pp_lcnet": _Family("encoder", classifier="head"),
    "pvt": _Family("pvt", 1),
    "pvt_v2": _Family("pvt_v2"),
    "regnet": _Family("regnet"),
    "resnet": _Family("resnet"),
    "segformer": _Family("segformer"),
    "siglip": _Family("vision_model"),
    "siglip2": _Family("vision_model"),
    "swiftformer": _Family(
        "swiftformer", norm="norm", classifier="head", has_channels_first_norm=True
    ),
    "swin": _Family("swin"),
    "swinv2": _Family("swinv2"),
    "textnet": _Family("textnet", classifier="fc"),
    "timm_wrapper": _Family("timm_model", classifier="timm_model"),
    "vit": _Family("vit", 1),
    "vit_msn": _Family("vit", 1),
}
_OUTPUT_OPTIONS = frozenset({"output_attentions", "output_hidden_states"})
_HUB_OPTIONS = ("commit_message", "create_pr", "private", "token", "max_shard_size")
_SINGLE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"


class TransformersAdapter(HeadAdapterMixin):
    """Takes `labels`, and returns `.loss`, `.logits`, `.hidden_states` and `.attentions`."""

    library = "transformers"

    config: Any
    loss_function: Any

    @classmethod
    def select_mixin(cls, model: Any) -> type[HeadAdapterMixin]:
        mixins = {"siglip2": Siglip2Adapter, "timm_wrapper": TimmWrapperAdapter}
        return mixins.get(_get_model_type(model), TransformersAdapter)

    @classmethod
    def locate_head(cls, model: Any) -> HeadLocation:
        family = _FAMILIES.get(_get_model_type(model))
        if family is None or not any(
            base.__name__.endswith("ForImageClassification") for base in type(model).__mro__
        ):
            raise UnsupportedModelError(
                model,
                "the supported transformers models are the ...ForImageClassification classes of "
                + ", ".join(_FAMILIES),
            )
        return HeadLocation(
            family.classifier,
            family.norm if family.norm in dict(model.named_modules()) else None,
            get_keyword_names(model.get_submodule(family.backbone).forward) | _OUTPUT_OPTIONS,
        )

    @classmethod
    def get_input_size(cls, model: Any) -> InputSize:
        config = getattr(model.config, "vision_config", model.config)
        size = getattr(config, "image_size", 224)
        height, width = (size, size) if isinstance(size, int) else size
        return getattr(config, "num_channels", 3), height, width

    @classmethod
    def apply_mixin(cls, model: Any, location: HeadLocation) -> Self:
        adapter = super().apply_mixin(model, location)
        assigned_loss = dict(model.named_children()).get("loss_function")
        if assigned_loss is not None:
            nn.Module.__delattr__(model, "loss_function")
            adapter.criterion = assigned_loss
        if hasattr(getattr(model, "vision_model", None), "use_head"):
            model.vision_model.use_head = False  # SigLIP's attention pooling
        return adapter

    @property
    def class_names(self) -> list[str] | None:
        """The values of `config.id2label`, or None if they are the default `LABEL_<index>`."""
        id2label = self.config.id2label  # Its keys are often strings, as they are in JSON.
        names = [str(id2label[key]) for key in sorted(id2label, key=int)]
        return None if names == get_default_class_names(len(names)) else names

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        names = get_default_class_names(self.config.num_labels) if names is None else names
        self.config.id2label = dict(enumerate(names))
        self.config.label2id = {name: index for index, name in enumerate(names)}

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.Module would register a submodule, which the `loss_function` property then hides.
        if name == "loss_function" and isinstance(value, nn.Module):
            name = "criterion"
        if name == "criterion" and isinstance(value, AsymmetricLoss | nn.BCEWithLogitsLoss):
            self.config.problem_type = _MULTI_LABEL  # `pipeline` then applies a sigmoid.
        super().__setattr__(name, value)

    def spatial_features(self, images: Tensor, **options: Any) -> Tensor:
        return self._run_backbone(images, **options)[0]

    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        from transformers.modeling_outputs import ImageClassifierOutput

        backbone_options, head_options = self._split_options(options)
        self._add_padding_mask(head_options, backbone_options.get("pixel_attention_mask"))
        features, backbone_output = self._run_backbone(pixel_values, **backbone_options)
        if labels is not None and (self.criterion is not None or "labels" in self._head_keywords):
            result = self._call_head(features, labels, **head_options)
            loss, logits = result.loss, result.logits
        else:
            logits = self._call_head(features, **head_options)
            loss = None if labels is None else self._compute_default_loss(logits, labels)

        output = ImageClassifierOutput(
            loss=loss,
            logits=logits,
            hidden_states=backbone_output.get("hidden_states"),
            attentions=backbone_output.get("attentions"),
        )
        return_dict = self.config.return_dict if return_dict is None else return_dict
        return output if return_dict else output.to_tuple()

    def gradient_checkpointing_enable(self, *args: Any, **kwargs: Any) -> None:
        """Enable activation checkpointing in the backbone and in the head."""
        super().gradient_checkpointing_enable(*args, **kwargs)  # type: ignore[misc]
        self._set_head_checkpointing(True)

    def gradient_checkpointing_disable(self) -> None:
        """Disable activation checkpointing in the backbone and in the head."""
        super().gradient_checkpointing_disable()  # type: ignore[misc]
        self._set_head_checkpointing(False)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        **options: Any,
    ) -> None:
        """Save as transformers does, with the config that `mlkernels.from_pretrained` reads.

        The keys are those of `state_dict()`, not the legacy names.
        """
        if getattr(self.get_classifier(), "out_features", None) not in (None, self.num_labels):
            self._update_class_count()  # The head was resized directly, so `id2label` is stale.
        config_text = format_config(describe_model(self).to_dict())
        options["save_original_format"] = False
        super().save_pretrained(  # type: ignore[misc]
            save_directory, is_main_process=is_main_process, state_dict=state_dict, **options
        )
        model: Any = self
        # With a PEFT adapter loaded, transformers writes only the adapter.
        has_peft_adapter = getattr(model, "_hf_peft_config_loaded", False)
        if model.should_save_on_this_rank(is_main_process) and not has_peft_adapter:
            Path(save_directory, CONFIG_NAME).write_text(config_text, encoding="utf-8")
            if push_to_hub:
                hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
                model.push_to_hub(options.get("repo_id", Path(save_directory).name), **hub_options)

    def _run_backbone(self, pixel_values: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """Return the spatial features and the backbone's output dictionary."""
        family = _FAMILIES[self.config.model_type]
        if family.stem is not None:
            pixel_values = self.get_submodule(family.stem)(pixel_values)
        output = self.get_submodule(family.backbone)(pixel_values, return_dict=True, **options)
        x = output.last_hidden_state
        if x.ndim == 3:
            start = family.prefix_token_count + getattr(self.config, "num_register_tokens", 0)
            return self._apply_norm(x[:, start:]), output
        if family.has_channels_first_norm:
            return self._apply_norm(x), output
        return self._apply_norm(x.movedim(1, -1)).movedim(-1, 1), output

    def _compute_default_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Apply `loss_function`, with `problem_type` selected by the shape of `labels`."""
        if self.config.problem_type != "regression":
            if logits.shape[1] == 1 and labels.ndim == 1:
                labels = labels[:, None]
            is_multi_label = labels.shape == logits.shape
            self.config.problem_type = _MULTI_LABEL if is_multi_label else _SINGLE_LABEL
            if is_multi_label and not labels.is_floating_point():
                labels = labels.to(logits.dtype)
        loss: Tensor = self.loss_function(labels, logits, self.config)
        return loss

    def _set_class_count(self, class_count: int | None) -> None:
        config = self.config
        self.num_labels = class_count or config.num_labels
        if config.problem_type == _SINGLE_LABEL or (
            config.problem_type == "regression" and self.num_labels != config.num_labels
        ):
            config.problem_type = None  # It describes the previous classifier.
        config.num_labels = self.num_labels  # This keeps `id2label` if the count is unchanged.
        if len(config.id2label or ()) != self.num_labels:  # PVT's `num_labels` is a plain field.
            self.class_names = None


class Siglip2Adapter(TransformersAdapter):
    """SigLIP 2 takes padded batches of flattened patches."""

    @classmethod
    def get_input_size(cls, model: Any) -> InputSize:
        config = model.config.vision_config
        image_size = math.isqrt(config.num_patches) * config.patch_size
        return config.num_channels, image_size, image_size

    # The Trainer drops the dataset columns that this signature does not name.
    def forward(  # type: ignore[override]
        self,
        pixel_values: Tensor,
        pixel_attention_mask: Tensor | None = None,
        spatial_shapes: Tensor | None = None,
        labels: Tensor | None = None,
        **options: Any,
    ) -> Any:
        options |= {"pixel_attention_mask": pixel_attention_mask, "spatial_shapes": spatial_shapes}
        return super().forward(pixel_values, labels, **options)

    def _compute_sample_features(self, images: Tensor) -> Tensor:
        size = self.config.vision_config.patch_size
        patches = images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 4, 5, 1)
        return self.spatial_features(
            patches.flatten(3).flatten(1, 2),
            pixel_attention_mask=None,
            spatial_shapes=torch.tensor([patches.shape[1:3]] * len(images), device="cpu"),
        )


class TimmWrapperAdapter(TransformersAdapter):
    """Delegates to a `TimmAdapter` on the wrapped timm model."""

    timm_model: Any

    @classmethod
    def locate_head(cls, model: Any) -> HeadLocation:
        super().locate_head(model)
        location = TimmAdapter.locate_head(model.timm_model)
        return replace(
            location,
            classifier=f"timm_model.{location.classifier}",
            backbone_options=location.backbone_options | _OUTPUT_OPTIONS,
        )

    @classmethod
    def get_input_size(cls, model: Any) -> InputSize:
        return TimmAdapter.get_input_size(model.timm_model)

    @classmethod
    def apply_mixin(cls, model: Any, location: HeadLocation) -> Self:
        TimmAdapter.apply_mixin(model.timm_model, TimmAdapter.locate_head(model.timm_model))
        return super().apply_mixin(model, location)

    def _split_options(self, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        backbone_options, head_options = super()._split_options(options)
        self._add_padding_mask(head_options, backbone_options.get("patch_valid"))
        return backbone_options, head_options

    def _run_backbone(self, pixel_values: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if options.pop("output_attentions", None):
            raise ValueError("timm models do not support output_attentions=True")
        indices = options.pop("output_hidden_states", None)
        indices = self.config.output_hidden_states if indices is None else indices
        timm_model = self.timm_model
        parameter = next(timm_model.parameters())
        pixel_values = pixel_values.to(parameter.device, parameter.dtype)
        if not indices:
            output, hidden_states = timm_model.forward_features(pixel_values, **options), None
        elif timm_model._uses_intermediates:
            raise ValueError(
                f"{self.config.architecture} does not support output_hidden_states after "
                "replace_head, which removes its class-token layers"
            )
        else:
            output, hidden_states = timm_model.forward_intermediates(
                pixel_values, indices=None if indices is True else indices, **options
            )
        tokens = output["patches"] if isinstance(output, dict) else output
        return timm_model.forward_head(tokens, pre_logits=True), {"hidden_states": hidden_states}

    def _install_head(self, head: nn.Module) -> None:
        self.timm_model._feature_shape = self._feature_shape
        self.timm_model._install_head(head)
        super()._install_head(head)

    def _set_class_count(self, class_count: int | None) -> None:
        self.timm_model._set_class_count(class_count)
        super()._set_class_count(class_count)


def _get_model_type(model: Any) -> str:
    return str(getattr(getattr(model, "config", None), "model_type", ""))
