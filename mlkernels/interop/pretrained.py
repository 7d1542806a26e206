"""Saving a model to a directory, and loading it from a directory or a hub."""

import inspect
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from mlkernels.interop.adapter import HeadAdapterMixin, eval_mode, get_class_count
from mlkernels.interop.add_experts import add_experts
from mlkernels.interop.backbone_config import (
    TIMM_CONFIG_KEY,
    build_backbone,
    describe_custom_backbone,
)
from mlkernels.interop.model_config import (
    FORMAT_VERSION,
    WHOLE_MODEL_CLASSES,
    SavedConfig,
    describe_model,
    get_criteria,
)
from mlkernels.interop.module_config import Description, build_module, decode_arguments
from mlkernels.interop.replace_head import replace_head
from mlkernels.interop.storage import (
    CONFIG_NAME,
    ModelSource,
    check_destination,
    write_model,
)
from mlkernels.interop.timm_models import TimmAdapter
from mlkernels.layers.inference import InferenceModule
from mlkernels.sharding.saving import create_save_context, enable_fsdp_hooks
from mlkernels.utils.collectives import is_dtensor
from mlkernels.utils.torch_private import remove_compiled_wrappers, unwrap_compiled

PathLike = str | os.PathLike[str]
ModuleFactory = Callable[..., nn.Module]


def save_pretrained(
    model: nn.Module,
    directory: PathLike,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
    thresholds: Sequence[float] | Tensor | None = None,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Atomically write `config.json` and `model.safetensors` for `from_pretrained`.

    The backbone is first rebuilt from the config and compared with `model` on
    one image. If it differs, it is saved as a custom backbone, with a warning.

    Args:
        model: A head, the result of `replace_head` or `add_experts`, a `TransFG`, a `YOLOS` or a
            timm classifier. Under `torch.distributed`, pass the unwrapped model on one rank; if it
            has a sharded head or is under FSDP2, on every rank.
        directory: The output directory, which is created if necessary. Other files in it are kept.
        class_names: The N unique class names, in logit order.
        preprocessing: JSON data that describes the input. For a timm backbone the default is its
            `"size"`, `"mean"` and `"std"`.
        thresholds: N probability thresholds.
        metadata: Any further JSON data. This and the previous three default to the model's
            attribute of the same name, which `from_pretrained` sets.
        overwrite: Replace a model that `directory` already contains.

    Raises:
        FileExistsError: `directory` contains a model and `overwrite` is False, or contains a
            `config.json` that is not a model's.
        TypeError: `model` is of a type that cannot be saved.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    model, path = unwrap_compiled(model), Path(directory)
    context = create_save_context(model)
    context.run(lambda: check_destination(path, overwrite) if context.is_writer else None)
    config = context.run(
        lambda: _create_config(model, class_names, preprocessing, thresholds, metadata)
    )
    state = _normalize_keys(context.get_state_dict())
    contents = _verify_backbone(model, config, state).to_dict()
    context.run(lambda: write_model(path, contents, state) if context.is_writer else None)


def _create_config(
    model: nn.Module,
    class_names: Sequence[str] | None,
    preprocessing: Mapping[str, Any] | None,
    thresholds: Sequence[float] | Tensor | None,
    metadata: Mapping[str, Any] | None,
) -> SavedConfig:
    """Validate the arguments of `save_pretrained`, and return the config that they give."""
    _check_savable(model)
    config = describe_model(model)
    if class_names is not None:
        if isinstance(class_names, str):
            raise TypeError(f"class_names must be a sequence of strings, got {class_names!r}")
        config = replace(config, class_names=list(class_names))
        check_class_names(config.class_names or [])
    if thresholds is not None:
        config = replace(config, thresholds=_convert_thresholds(thresholds))
    if preprocessing is not None:
        config = replace(config, preprocessing=dict(preprocessing))
    if metadata is not None:
        config = replace(config, metadata=dict(metadata))
    for name in ("preprocessing", "metadata"):
        try:
            json.dumps(getattr(config, name))
        except TypeError as error:
            raise TypeError(f"{name} must contain only JSON values: {error}") from error
    _check_label_counts(config, model)
    return config


def from_pretrained(
    directory_or_hub_id: PathLike,
    *,
    head: ModuleFactory | None = None,
    backbone: Callable[[], nn.Module] | None = None,
    device: torch.device | str = "cpu",
    revision: str | None = None,
) -> Any:
    """Load a saved model. No code is imported from its files, and no other weights are fetched.

    Args:
        directory_or_hub_id: The output of `save_pretrained`, of a transformers model's own
            `save_pretrained`, of the `Trainer` or of timm's `save_for_hf`; or the `"owner/name"`
            of a Hugging Face Hub repository that contains one.
        head: For a custom head, its class or a function. If the head has a
            `get_constructor_arguments` method, its class is called with the saved arguments.
            Otherwise the call is `head(in_features)`, plus `num_classes=` if it has that parameter.
        backbone: For a custom backbone, a function that returns it as it was before `replace_head`.
        device: The device of the result.
        revision: The branch, tag or commit of a hub repository.

    Returns:
        The model in eval mode, with the saved dtypes. Its `class_names`, `preprocessing`,
        `thresholds` and `metadata` attributes hold the saved values.

    Raises:
        FileNotFoundError: The directory, the repository or one of its files does not exist.
        ValueError: The files are invalid, or `head` or `backbone` is required.
    """
    source = ModelSource(directory_or_hub_id, revision)
    config = _parse_config(source)
    try:
        model = _build_model(config, _normalize_keys(source.load_weights()), head, backbone)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"cannot build the model of {source.name!r}: {type(error).__name__}: {error}"
        ) from error
    _check_label_counts(config, model)
    for name in ("class_names", "preprocessing", "thresholds", "metadata"):
        setattr(model, name, getattr(config, name))
    return model.to(device)


def load_config(directory_or_hub_id: PathLike, *, revision: str | None = None) -> SavedConfig:
    """Read the config of a saved model without its weights.

    Args:
        directory_or_hub_id: As in `from_pretrained`.
        revision: As in `from_pretrained`.

    Returns:
        The descriptions of the backbone and head, class names, preprocessing and thresholds.
    """
    return _parse_config(ModelSource(directory_or_hub_id, revision))


def check_class_names(class_names: Sequence[str]) -> None:
    """Check that `class_names` are unique strings."""
    for name in class_names:
        if not isinstance(name, str):
            raise TypeError(f"class_names must contain only strings, got {name!r}")
    if duplicates := [name for name, count in Counter(class_names).items() if count > 1]:
        raise ValueError(f"class_names must be unique, got {duplicates[0]!r} more than once")


class UnsavedCriterion(nn.Module):
    """Replaces a custom loss in a loaded model, so that training cannot use another by mistake."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"the model was saved with the custom criterion {self.name}, which cannot be loaded; "
            "assign it to the criterion attribute again before passing labels"
        )


def _check_savable(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, InferenceModule):
            raise TypeError("model is a for_inference() copy; save the model that it was made from")
        if type(module).__module__.startswith("peft."):
            raise TypeError(
                f"model contains a PEFT layer at {path!r}; call merge_and_unload() before saving"
            )
    for name, parameter in model.named_parameters():
        if parameter.is_meta or not (type(parameter.data) is Tensor or is_dtensor(parameter)):
            raise TypeError(f"parameter {name} is quantized or on the meta device")


def _normalize_keys(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {remove_compiled_wrappers(key): value for key, value in state.items()}


def _convert_thresholds(thresholds: Sequence[float] | Tensor) -> list[float]:
    values = torch.as_tensor(thresholds, dtype=torch.float64, device="cpu")
    if values.ndim != 1:
        raise ValueError(f"thresholds must have shape [N], got {list(values.shape)}")
    if len(invalid := values[~((values >= 0) & (values <= 1))]):
        raise ValueError(f"thresholds must be from 0 to 1, got {invalid[0].item()}")
    return values.tolist()


def _check_label_counts(config: SavedConfig, model: Any) -> None:
    if isinstance(model, HeadAdapterMixin):
        class_count = get_class_count(model.get_classifier(), model._feature_shape)
    else:
        class_count = model.num_classes if config.backbone["library"] else model.out_features
    for name in ("class_names", "thresholds"):
        values = getattr(config, name)
        if values is not None and class_count is not None and len(values) != class_count:
            raise ValueError(
                f"{name} has {len(values)} entries, but the model has {class_count} classes"
            )


def _parse_config(source: ModelSource) -> SavedConfig:
    config = source.config
    if TIMM_CONFIG_KEY in config.get("pretrained_cfg", {}):  # Written by timm's `save_for_hf`.
        label_names = config.get("label_names")
        config = config["pretrained_cfg"][TIMM_CONFIG_KEY]
        if isinstance(label_names, list):
            config = config | {"class_names": label_names}
    version = config.get("format")
    if version == 1:
        raise ValueError(
            f"{source.name!r} has format 1; load it with mlkernels.recipes.load_classifier"
        )
    if version is None or "backbone" not in config:
        raise ValueError(f"the {CONFIG_NAME} of {source.name!r} describes no mlkernels model")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{source.name!r} has format {version!r}, but this version of mlkernels reads format "
            f"{FORMAT_VERSION}"
        )
    return SavedConfig.from_dict(config)


@torch.inference_mode(False)
def _build_model(
    config: SavedConfig,
    state: Mapping[str, Tensor],
    head: ModuleFactory | None = None,
    backbone: Callable[[], nn.Module] | None = None,
) -> Any:
    """Build the model of `config` on the CPU, and load `state` strictly."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = _build_architecture(config, state, head, backbone)
        for path, description in config.criteria.items():
            parent = model.get_submodule(path)
            if description.get("custom"):
                prefix = f"{path}.criterion.".lstrip(".")
                state = {key: value for key, value in state.items() if not key.startswith(prefix)}
                parent.criterion = UnsavedCriterion(description["type"])
            else:
                parent.criterion = build_module(description)

    dtype = next((state[k].dtype for k, _ in model.named_parameters() if k in state), None)
    nn.Module.to(model, dtype)  # For the buffers that a state_dict omits.
    for key, tensor in chain(model.named_parameters(), model.named_buffers()):
        if key in state and tensor.is_floating_point() and state[key].is_floating_point():
            tensor.data = tensor.data.to(state[key].dtype)
    try:
        nn.Module.load_state_dict(model, state)  # TimmWrapper's override renames keys.
    except RuntimeError as error:
        raise ValueError(f"the weights do not match {CONFIG_NAME}: {error}") from error
    return model.eval()


def _build_architecture(
    config: SavedConfig,
    state: Mapping[str, Tensor],
    head: ModuleFactory | None,
    backbone: Callable[[], nn.Module] | None,
) -> Any:
    description = config.head or {}
    is_whole_model = config.backbone["library"] == "mlkernels"
    if head is not None and (is_whole_model or description.get("type") in (None, "add_experts")):
        raise ValueError("head= applies only to a model that was saved after replace_head")
    is_bare_head = config.backbone["library"] is None
    if backbone is not None and (is_whole_model or is_bare_head):
        raise ValueError(f"backbone= does not apply to a {description['type']}")
    if is_whole_model:
        weights = {key: value for key, value in state.items() if not key.startswith("criterion.")}
        cls = WHOLE_MODEL_CLASSES[description["type"]]
        model = cls.from_state_dict(weights, **description["arguments"], device="cpu")
        model.pretrained_cfg = decode_arguments(config.backbone["pretrained_cfg"])
        return model

    if backbone is None and config.backbone.get("custom"):
        raise ValueError(_format_custom_backbone_message(config.backbone))
    if head is None and description.get("custom"):
        raise ValueError(
            f"the head is a {description['type']} with custom code; pass its class, or a function "
            "that builds it, as from_pretrained(..., head=...)"
        )
    for name, factory in (("head", head), ("backbone", backbone)):
        if isinstance(factory, nn.Module):
            raise ValueError(
                f"{name}= must be a class or a function, got a {type(factory).__name__} instance"
            )
    if is_bare_head:
        return _build_head(description, description["in_features"], head)
    model = build_backbone(config.backbone) if backbone is None else backbone()
    if not description:
        return model
    if description["type"] == "add_experts":
        return add_experts(model, **description["arguments"])
    input_size = description["input_size"]
    return replace_head(
        model,
        head=lambda in_features: _build_head(description, in_features, head),
        input_size=input_size and tuple(input_size),
    )


def _build_head(
    description: Description, in_features: int, head: ModuleFactory | None
) -> nn.Module:
    if head is None:
        return build_module(description)
    if isinstance(head, type) and "arguments" in description:
        return head(**decode_arguments(description["arguments"]))
    if "num_classes" in inspect.signature(head).parameters and description.get("num_classes"):
        return head(in_features, num_classes=description["num_classes"])
    return head(in_features)


def _format_custom_backbone_message(description: Description) -> str:
    return (
        f"the {description['name']} backbone cannot be rebuilt from {CONFIG_NAME}, because "
        f"{description['reason']}. To load it, pass a function that builds it as "
        "from_pretrained(..., backbone=...)"
    )


def _verify_backbone(model: Any, config: SavedConfig, state: Mapping[str, Tensor]) -> SavedConfig:
    """Return `config`, with the backbone marked as custom if rebuilding does not reproduce it."""
    library = config.backbone["library"]
    if library not in (None, "mlkernels") and not config.backbone.get("custom"):
        reason = _find_rebuild_difference(model, config, state)
        if reason is not None:
            config = replace(config, backbone=describe_custom_backbone(model, library, reason))
    if config.backbone.get("custom"):
        warnings.warn(_format_custom_backbone_message(config.backbone), stacklevel=3)
    return config


@torch.no_grad()
def _find_rebuild_difference(
    model: Any, config: SavedConfig, state: Mapping[str, Tensor]
) -> str | None:
    """Rebuild the backbone, and return how it differs from that of `model`, or None."""
    is_adapter = isinstance(model, HeadAdapterMixin)
    compares_features = is_adapter and not getattr(model, "has_experts", False)
    omitted = [f"{path}.criterion.".lstrip(".") for path in get_criteria(model)]
    config = replace(config, criteria={})
    if compares_features:
        omitted.append(f"{model._location.classifier}.")
        identity = {"type": "Identity", "arguments": {}, "input_size": model._input_size}
        config = replace(config, head=identity)
    state = {key: value for key, value in state.items() if not key.startswith(tuple(omitted))}
    try:
        rebuilt = _build_model(config, state)
    except (AssertionError, TypeError, ValueError) as error:
        return f"rebuilding it failed ({error})"

    parameter = next(model.parameters())
    mixin = model if is_adapter else TimmAdapter
    input_size = getattr(model, "_input_size", None) or mixin.get_input_size(model)
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(1, *input_size, generator=generator, device="cpu")
    images = images.to(parameter.device, parameter.dtype)
    dtypes = {parameter.dtype for parameter in model.parameters()}
    half_dtype = next(iter(dtypes & {torch.float16, torch.bfloat16}), None)
    is_mixed = half_dtype is not None and len(dtypes) > 1  # Such a model runs under autocast.
    with (
        eval_mode(model),
        enable_fsdp_hooks(model, "_compute_sample_features"),
        torch.autocast(parameter.device.type, half_dtype, enabled=is_mixed),
    ):
        expected, actual = (
            module._compute_sample_features(images) if compares_features else module(images)
            for module in (model, rebuilt.to(parameter.device))
        )
    # Memory formats and kernels may differ between the two, and so may the rounding.
    tolerance = max(5e-3, 8 * torch.finfo(expected.dtype).eps)
    if actual.shape != expected.shape or (
        (actual - expected).float().norm() > tolerance * expected.float().norm()
    ):
        return f"it computes other values than a new {config.backbone['name']} with its weights"
    return None
