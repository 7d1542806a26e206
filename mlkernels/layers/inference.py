"""Frozen copies of modules for inference."""

from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlkernels.layers.frozen_linear import FrozenLinear
from mlkernels.utils.torch_private import is_plain_module


class InferenceModule(nn.Module):
    """The base class of what `for_inference()` returns. It stays in eval mode."""

    _source: "_ModuleTemplate | None" = None

    def register_source(self, source: nn.Module) -> None:
        """Make `load_state_dict` also accept the `state_dict` of `source`, the original head.

        Only the structure of `source` is kept. Loading rebuilds it with the new weights, and
        takes the tensors of its `for_inference()`.

        Raises:
            ValueError: A module of `source` has a replaced `forward`. The copy would bypass it, or
                through its closure call the original layer.
        """
        check_forward_methods(source)
        self._source = _ModuleTemplate(source)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever `mode` is."""
        return super().train(False)

    def _convert_source(self, source: Any) -> nn.Module:
        """Return the inference copy of the rebuilt `source`. Override it to pass arguments."""
        return source.for_inference()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        own_state = self.state_dict(keep_vars=True)
        derived_keys = own_state.keys() - self._source.get_keys() if self._source else set()
        if self._source and state and derived_keys and derived_keys.isdisjoint(state):
            source = self._source.materialize(state, next(iter(own_state.values())).device)
            for key in state:
                del state_dict[prefix + key]
            state_dict.update(self._convert_source(source).state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _ModuleTemplate:
    """A copy of a module whose `state_dict` is on the meta device. It is not a submodule."""

    def __init__(self, module: nn.Module) -> None:
        tensors = [t for t in module.state_dict(keep_vars=True).values() if isinstance(t, Tensor)]
        self._module = deepcopy(module, {id(t): _copy_to_meta(t) for t in tensors})

    def get_keys(self) -> set[str]:
        return set(self._module.state_dict(keep_vars=True))

    def materialize(self, state: dict[str, Any], device: torch.device) -> nn.Module:
        """Return the module with the weights `state`, which must be complete, on `device`."""
        module = deepcopy(self._module)
        dtypes = {
            key: tensor.dtype
            for key, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and tensor.is_floating_point()
        }
        state = {key: t.to(dtypes[key]) if key in dtypes else t for key, t in state.items()}
        module.load_state_dict(state, assign=True)
        return module if device.type == "meta" else module.to(device)


def _copy_to_meta(tensor: Tensor) -> Tensor:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, requires_grad=False) if isinstance(tensor, nn.Parameter) else meta


def check_forward_methods(source: nn.Module) -> None:
    """Raise `ValueError` if a module of `source` has a replaced `forward`."""
    for path, module in source.named_modules():
        if "forward" in vars(module):
            raise ValueError(
                f"for_inference() cannot copy the replaced forward of {path or 'the head'}; "
                "delete that attribute, or call the original head"
            )


def copy_for_inference[Module: nn.Module](module: Module) -> Module:
    """Return a frozen copy in eval mode, with PEFT adapters merged.

    Each `nn.Linear` becomes a `FrozenLinear`. A layer that is quantized, subclassed or hooked
    is copied unchanged, and so keeps its behavior.
    """
    return _convert_layers(deepcopy(module).eval()).requires_grad_(False)


def _convert_layers(module: Any) -> Any:
    if hasattr(module, "merge") and hasattr(module, "get_base_layer"):
        if module.disable_adapters and module.merged:
            module.unmerge()
        elif not (module.disable_adapters or module.merged):
            module.merge()
        module = module.get_base_layer()
    if is_plain_module(module, (nn.Linear,)):
        return FrozenLinear(module.weight, module.bias).eval()
    for name, child in module.named_children():
        setattr(module, name, _convert_layers(child))
    return module
