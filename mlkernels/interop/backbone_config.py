"""JSON descriptions of timm, torchvision and transformers backbones.

A description is `{"library": ..., "name": ..., "arguments": {...}}`. The name is looked up in the
library's own registry, and building a backbone reads no file and downloads nothing. A backbone
without a registered name has `"custom": true`.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mlkernels.interop.adapter import HeadAdapterMixin
from mlkernels.interop.module_config import (
    Description,
    NotSerializableError,
    decode_arguments,
    encode_arguments,
)
from mlkernels.interop.transformers_backbone import silence_transformers

TIMM_CONFIG_KEY = "mlkernels"

# Weight sources, which may be local paths, and the labels of the original classifier.
_OMITTED_TIMM_FIELDS = frozenset(
    {"url", "file", "state_dict", "source", "hf_hub_id", "hf_hub_filename"}
    | {"label_names", "label_descriptions", "label_offset", TIMM_CONFIG_KEY}
)
# Arguments that make a library load weights or code.
_LOADER_ARGUMENTS = frozenset(
    {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}
    | {"weights", "weights_backbone"}
)
_TRANSFORMERS_LOADER_FIELDS = ("auto_map", "_implementation", "_implementation_internal")


def describe_backbone(model: nn.Module, library: str) -> Description:
    """Return the description of `model` as `library` constructed it."""
    try:
        return {"library": library, **_DESCRIBERS[library](model)}
    except NotSerializableError as error:
        return describe_custom_backbone(model, library, str(error))


def describe_custom_backbone(model: nn.Module, library: str, reason: str) -> Description:
    """Return the description of a backbone that the caller of `from_pretrained` must supply."""
    return {"library": library, "name": type(model).__name__, "custom": True, "reason": reason}


def build_backbone(description: Description) -> nn.Module:
    """Construct the backbone of a description that is not custom, with new weights."""
    library = description["library"]
    if library not in _BUILDERS:
        raise ValueError(f"unknown backbone library {library!r}; expected one of {list(_BUILDERS)}")
    return _BUILDERS[library](description)


def get_pretrained_cfg(model: nn.Module) -> dict[str, Any]:
    """Return the portable fields of timm's `pretrained_cfg` as JSON values."""
    config = vars(model).get("pretrained_cfg", {})  # The attribute of an adapter would recurse.
    return encode_arguments({k: v for k, v in config.items() if k not in _OMITTED_TIMM_FIELDS})


def record_timm_pooling(model: Any) -> None:
    """Record the pooling type, before a change to `model` hides it from `get_model_args`."""
    import timm

    if hasattr(model, "_model_args"):
        pool_type = timm.models.get_model_args(model).get("global_pool")
        model._model_args = model._model_args | {"global_pool": pool_type}


def _describe_timm(model: Any) -> Description:
    import timm

    pretrained_cfg = get_pretrained_cfg(model)
    name = pretrained_cfg.get("architecture")
    if name is None or not hasattr(model, "_model_args"):
        raise NotSerializableError("it was not created by timm.create_model")
    # `get_model_args` omits the drop rates, and after `replace_head` it would describe the head.
    arguments = {k: v for k, v in model._model_args.items() if k != TIMM_CONFIG_KEY}
    if not isinstance(model, HeadAdapterMixin):
        arguments |= timm.models.get_model_args(model)
    return {
        "name": name,
        "arguments": encode_arguments(arguments),
        "pretrained_cfg": pretrained_cfg,
    }


def _build_timm(description: Description) -> nn.Module:
    import timm

    _check_timm_arguments(description["name"], description["arguments"])
    fields = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
    config = decode_arguments(description["pretrained_cfg"])
    return timm.create_model(
        description["name"],
        pretrained_cfg={key: config[key] for key in config.keys() & fields - _OMITTED_TIMM_FIELDS},
        **decode_arguments(description["arguments"]),
    )


def _check_timm_arguments(name: str, arguments: dict[str, Any]) -> None:
    import timm

    if ":" in name or not timm.is_model(name):  # "hf-hub:" and "local-dir:" name other sources.
        raise ValueError(f"backbone name {name!r} is not a model of timm {timm.__version__}")
    _check_arguments(arguments)


def _check_arguments(arguments: dict[str, Any]) -> None:
    if names := sorted(arguments.keys() & _LOADER_ARGUMENTS):
        raise ValueError(f"backbone arguments must not contain {names}, which load other files")


class _EmptyOnMetaDevice(TorchFunctionMode):
    """Allocates weights on the meta device. RegNet's constructor needs its other tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))


def _describe_torchvision(model: Any) -> Description:
    """torchvision records no name, so find the smallest model that has all backbone weights."""
    import torchvision

    arguments = {
        name: getattr(model, name)
        for name in ("image_size", "transform_input")
        if hasattr(model, name)
    }
    if "transform_input" in arguments:
        arguments["init_weights"] = False
    if isinstance(model, torchvision.models.ResNet) and model.dilation > 1:
        stages = (model.layer2, model.layer3, model.layer4)
        if getattr(model, "has_experts", False):
            stages = (*stages[:2], model.get_classifier().experts[0].block.layer4)
        is_dilated = [stage[0].stride == 1 for stage in stages]
        arguments["replace_stride_with_dilation"] = is_dilated

    head_prefix = f"{model._location.classifier}."
    shapes = {k: v.shape for k, v in model.state_dict().items() if not k.startswith(head_prefix)}
    shapes = {key: shape for key, shape in shapes.items() if not key.startswith("criterion.")}
    key_counts = {}
    for name in torchvision.models.list_models(torchvision.models):
        builder = torchvision.models.get_model_builder(name)
        if not isinstance(model, inspect.signature(builder).return_annotation):
            continue
        try:
            with _EmptyOnMetaDevice():
                candidate = builder(**arguments).state_dict()
        except (AssertionError, NotImplementedError):  # This variant rejects `arguments`.
            continue
        if shapes.items() <= {key: value.shape for key, value in candidate.items()}.items():
            key_counts[name] = len(candidate)
    if not key_counts:
        raise NotSerializableError("its weight shapes match no model of torchvision.models")
    return {"name": min(key_counts, key=key_counts.__getitem__), "arguments": arguments}


def _build_torchvision(description: Description) -> nn.Module:
    import torchvision

    name = description["name"]
    if name not in torchvision.models.list_models(torchvision.models):
        raise ValueError(f"backbone name {name!r} is not a torchvision classifier")
    _check_arguments(description["arguments"])
    model: nn.Module = torchvision.models.get_model(name, **description["arguments"])
    return model


def _describe_transformers(model: Any) -> Description:
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return {
        "name": model.config.model_type,
        "arguments": config,
        "eager_attention": model.config._attn_implementation == "eager",
    }


@silence_transformers()  # SigLIP's config warns about the token ids of its own defaults.
def _build_transformers(description: Description) -> nn.Module:
    import transformers

    name = description["name"]
    if name not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"backbone name {name!r} is not a model of transformers {transformers.__version__}"
        )
    config = transformers.CONFIG_MAPPING[name].from_dict(
        _remove_loader_fields(description["arguments"])
    )
    if name == "timm_wrapper":
        _check_timm_arguments(config.architecture, config.model_args or {})
    config.architectures = []
    options = {"attn_implementation": "eager"} if description["eager_attention"] else {}
    model: nn.Module = transformers.AutoModelForImageClassification.from_config(
        config, trust_remote_code=False, dtype=torch.float32, **options
    )
    return model


def _remove_loader_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields that name remote code or hub kernels, also from nested configs."""
    return {
        key: _remove_loader_fields(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.endswith(_TRANSFORMERS_LOADER_FIELDS)
    }


_DESCRIBERS: dict[str, Callable[[Any], Description]] = {
    "timm": _describe_timm,
    "torchvision": _describe_torchvision,
    "transformers": _describe_transformers,
}
_BUILDERS: dict[str, Callable[[Description], nn.Module]] = {
    "timm": _build_timm,
    "torchvision": _build_torchvision,
    "transformers": _build_transformers,
}
