"""JSON descriptions of heads and losses.

A description is `{"type": name, "arguments": {...}}`. The name is a key of a fixed table, never an
import path. A module outside that table has `"custom": true`.
"""

import inspect
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from mlkernels.heads.ace.head import ACEHead
from mlkernels.heads.blend import BlendedHead
from mlkernels.heads.concatenated import ConcatenatedHead
from mlkernels.heads.ctran.head import CTranHead
from mlkernels.heads.linear import LinearHead
from mlkernels.heads.ml_decoder.head import FusedMLDecoder
from mlkernels.heads.ml_decoder.zero_shot import ZeroShotMLDecoder
from mlkernels.heads.open_vocabulary.head import OpenVocabularyHead
from mlkernels.losses.asymmetric import AsymmetricLoss
from mlkernels.losses.set_loss import SetLoss
from mlkernels.utils.torch_private import unwrap_compiled

Description = dict[str, Any]

_MODULE_CLASSES: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        ACEHead,
        AsymmetricLoss,
        BlendedHead,
        ConcatenatedHead,
        CTranHead,
        FusedMLDecoder,
        LinearHead,
        OpenVocabularyHead,
        SetLoss,
        ZeroShotMLDecoder,
        nn.AdaptiveAvgPool2d,
        nn.BatchNorm1d,
        nn.BatchNorm2d,
        nn.BCEWithLogitsLoss,
        nn.Conv2d,
        nn.CrossEntropyLoss,
        nn.Dropout,
        nn.Dropout2d,
        nn.Flatten,
        nn.GELU,
        nn.Identity,
        nn.LayerNorm,
        nn.Linear,
        nn.ReLU,
        nn.Sequential,
        nn.SiLU,
    )
}
_IGNORED_PARAMETERS = frozenset({"args", "kwargs", "device", "dtype", "size_average", "reduce"})


class NotSerializableError(TypeError):
    """A value has no JSON description."""


def describe_module(module: Any) -> Description:
    """Return the description of a head or a loss.

    A custom module keeps its arguments if it has a `get_constructor_arguments` method.
    """
    module = unwrap_compiled(module)
    try:
        return _describe_builtin_module(module)
    except NotSerializableError:
        description = {"type": getattr(module, "__name__", type(module).__name__), "custom": True}
    if hasattr(type(module), "get_constructor_arguments"):
        try:
            return description | {"arguments": encode_arguments(module.get_constructor_arguments())}
        except NotSerializableError:
            pass
    return description


def build_module(description: Description) -> nn.Module:
    """Construct the module of a description that is not custom, with new weights."""
    name = description["type"]
    if name not in _MODULE_CLASSES:
        raise ValueError(f"unknown module type {name!r}; expected one of {list(_MODULE_CLASSES)}")
    cls = _MODULE_CLASSES[name]
    if cls is nn.Sequential:
        sequential = nn.Sequential()
        for child_name, child in description["children"]:
            sequential.add_module(child_name, build_module(child))
        return sequential
    arguments = decode_arguments(description["arguments"])
    if cls is ACEHead and arguments.get("expert") is not None:
        arguments["expert"] = partial(_decode_value, description["arguments"]["expert"])
    return cls(**arguments)


def encode_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Convert keyword arguments to JSON values, or raise `NotSerializableError`."""
    return {name: _encode_value(value) for name, value in arguments.items()}


def decode_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Invert `encode_arguments`. Lists become tuples, and tensors are filled with ones."""
    return {name: _decode_value(value) for name, value in arguments.items()}


def get_original_class(module: Any) -> Any:
    """Return the class of `module`, as it was before `fully_shard` and `shard_classes`."""
    cls = type(module)
    while cls.__module__.startswith(("torch.distributed.fsdp", "mlkernels.sharding")):
        cls = cls.__bases__[-1]
    return cls


def _describe_builtin_module(module: Any) -> Description:
    module = unwrap_compiled(module)
    cls = get_original_class(module)
    name = cls.__name__
    if cls not in _MODULE_CLASSES.values():
        raise NotSerializableError(f"{name} is a custom module")
    if cls is nn.Sequential:
        names = dict(module.named_children())
        if len(names) != len(module):
            raise NotSerializableError("a Sequential contains the same module twice")
        children = [[key, _describe_builtin_module(child)] for key, child in names.items()]
        return {"type": name, "children": children}
    if hasattr(cls, "get_constructor_arguments"):
        return {"type": name, "arguments": encode_arguments(module.get_constructor_arguments())}

    # Layers and losses store each constructor argument in an attribute of the same name.
    arguments = {}
    for key in inspect.signature(cls).parameters:
        if key in _IGNORED_PARAMETERS:
            continue
        if not hasattr(module, key):
            raise NotSerializableError(f"{name} does not store its argument {key}")
        arguments[key] = module.bias is not None if key == "bias" else getattr(module, key)
    return {"type": name, "arguments": encode_arguments(arguments)}


def _encode_value(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):  # Including numpy scalars.
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple):
        return [_encode_value(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return encode_arguments(value)
    if isinstance(value, Tensor):  # Its values are in the state_dict.
        return {"$tensor": list(value.shape)}
    if isinstance(value, nn.Module):
        return {"$module": _describe_builtin_module(value)}
    raise NotSerializableError(f"{value!r} is not a JSON value")


def _decode_value(value: Any) -> Any:
    match value:
        case {"$tensor": shape}:
            return torch.ones(shape)
        case {"$module": description}:
            return build_module(description)
        case dict():
            return decode_arguments(value)
        case list():
            return tuple(map(_decode_value, value))
    return value
