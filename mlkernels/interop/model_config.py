"""The contents of a saved model's `config.json`."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import nn

from mlkernels.heads.transfg.model import TransFG
from mlkernels.heads.yolos.model import YOLOS
from mlkernels.interop.adapter import HeadAdapterMixin
from mlkernels.interop.backbone_config import describe_backbone, get_pretrained_cfg
from mlkernels.interop.module_config import Description, describe_module, get_original_class
from mlkernels.utils.torch_private import remove_compiled_wrappers

FORMAT_VERSION = 2
DEFAULT_THRESHOLD = 0.5
WHOLE_MODEL_CLASSES: dict[str, Any] = {"TransFG": TransFG, "YOLOS": YOLOS}

# These make transformers raise an error that names mlkernels, whether or not it is installed. The
# auto classes read the first; a concrete class only warns about it, but reads the second.
_TRANSFORMERS_GUARD = {
    "model_type": "mlkernels",
    "transformers_weights": "use_mlkernels.from_pretrained_to_load_this_model.safetensors",
}


@dataclass(frozen=True)
class SavedConfig:
    """Everything that a saved model consists of, except its weights.

    Attributes:
        backbone: The backbone's `"library"`, `"name"` and constructor `"arguments"`. The
            library is None for a head that was saved alone.
        head: The head's `"type"` and constructor `"arguments"`, or None for a plain classifier.
        criteria: The descriptions of the losses, by the path of the module that holds each.
        class_names: The name of each class, or None.
        preprocessing: The image preprocessing, by default `"size"`, `"mean"` and `"std"`; or None.
        thresholds: The probability threshold of each class, or None.
        metadata: Any JSON data that the caller stored.
    """

    backbone: Description
    head: Description | None = None
    criteria: dict[str, Description] = field(default_factory=dict)
    class_names: list[str] | None = None
    preprocessing: dict[str, Any] | None = None
    thresholds: list[float] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of `config.json`."""
        return {"format": FORMAT_VERSION, **_TRANSFORMERS_GUARD, **vars(self)}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(**{item.name: config[item.name] for item in fields(cls) if item.name in config})


def describe_model(model: Any) -> SavedConfig:
    """Return the config of `model`, with the labels and preprocessing that it holds."""
    head: Description | None = None
    cls = get_original_class(model)
    if isinstance(model, HeadAdapterMixin):
        backbone, head = describe_backbone(model, model.library), _describe_head(model)
    elif cls in WHOLE_MODEL_CLASSES.values():
        pretrained_cfg = get_pretrained_cfg(model)
        name = pretrained_cfg.get("architecture")
        backbone = {"library": "mlkernels", "name": name, "pretrained_cfg": pretrained_cfg}
        try:
            head = {"type": cls.__name__, "arguments": model.get_constructor_arguments()}
        except ValueError as error:
            raise TypeError(f"{error}; save model.state_dict() instead") from error
    elif cls.__module__.startswith("timm.models.") and hasattr(model, "get_classifier"):
        backbone = describe_backbone(model, "timm")
    elif hasattr(cls, "get_constructor_arguments") and hasattr(model, "in_features"):
        backbone = {"library": None, "name": None}
        head = describe_module(model) | {"in_features": model.in_features}
    else:
        raise TypeError(
            "model must be a head, the result of replace_head or add_experts, a TransFG, a YOLOS "
            f"or a timm classifier, got {type(model).__name__}. Of a wrapped model, pass the "
            "inner module. Of a custom model, pass its head, or save its state_dict()."
        )
    return SavedConfig(
        backbone,
        head,
        criteria={path: describe_module(loss) for path, loss in get_criteria(model).items()},
        class_names=get_class_names(model),
        preprocessing=vars(model).get("preprocessing") or _get_default_preprocessing(model),
        thresholds=_as_list(vars(model).get("thresholds")),
        metadata=vars(model).get("metadata", {}),
    )


def get_criteria(model: nn.Module) -> dict[str, Any]:
    """Return the `criterion` attributes of `model` and its submodules, by module path."""
    return {
        remove_compiled_wrappers(path): criterion
        for path, module in model.named_modules()
        if (criterion := getattr(module, "criterion", None)) is not None
    }


def get_class_names(model: Any) -> list[str] | None:
    """Return the class names that `model` holds, or None."""
    return _as_list(getattr(model, "class_names", None))


def get_default_class_names(class_count: int) -> list[str]:
    """Return the names that transformers gives to unnamed classes."""
    return [f"LABEL_{index}" for index in range(class_count)]


def _describe_head(model: Any) -> Description:
    head = model.get_classifier()
    if not getattr(model, "has_experts", False):
        description = describe_module(head) | {"input_size": _as_list(model._input_size)}
        if description.get("custom"):
            description["num_classes"] = model._class_count
        return description
    arguments = {
        "class_counts": list(head.class_counts),
        "num_experts": len(head.starts),
        "across_ranks": head.across_ranks,
    }
    return {"type": "add_experts", "arguments": arguments}


def _get_default_preprocessing(model: Any) -> dict[str, Any] | None:
    config = vars(model).get("pretrained_cfg", {})
    if not all(config.get(key) for key in ("input_size", "mean", "std")):
        return None
    size = getattr(model, "_model_args", {}).get("img_size") or config["input_size"][1:]
    return {
        "size": [size, size] if isinstance(size, int) else list(size),
        "mean": list(config["mean"]),
        "std": list(config["std"]),
    }


def _as_list(values: Any) -> list[Any] | None:
    if values is None:
        return None
    return values.tolist() if hasattr(values, "tolist") else list(values)
