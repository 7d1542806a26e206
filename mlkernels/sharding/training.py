"""DDP, optimizers and gradient clipping for a model that has both DTensors and plain tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlkernels.utils.collectives import is_dtensor
from mlkernels.utils.torch_private import exclude_from_ddp


def get_sharded_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the class weights of the sharded heads in `model`, for FSDP2's `ignored_params`."""
    from mlkernels.sharding.heads import ShardedHeadMixin

    heads = [module for module in model.modules() if isinstance(module, ShardedHeadMixin)]
    return {parameter for head in heads for parameter in (head.weight, head.bias)}


def apply_ddp(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """Return `DistributedDataParallel(model, **options)`, which skips the sharded class weights."""
    exclude_from_ddp(model, get_sharded_parameters(model))
    return DistributedDataParallel(model, **options)


def split_param_groups(params: Iterable[Any]) -> list[dict[str, Any]]:
    """Separate DTensors from plain tensors, as fused and foreach optimizers require.

    Args:
        params: An optimizer's first argument: parameters, named parameters or parameter groups.

    Returns:
        Parameter groups. A group that has both kinds becomes two, with the same options.
    """
    groups = list(params)
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": groups}]
    return [
        group | {"params": subset} for group in groups for subset in _split_by_mesh(group["params"])
    ]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for DTensors and plain tensors. All ranks must call it.

    Args:
        parameters: The parameters whose gradients are scaled in place.
        max_norm: The maximum norm of all gradients as one vector.
        norm_type: The order of the norm, positive or `inf`.
        error_if_nonfinite: Raise if the norm is NaN or infinite.

    Returns:
        The norm before clipping, as a plain tensor that is equal on all ranks.
    """
    subsets = _split_by_mesh(parameters)
    norms: list[Any] = [
        nn.utils.get_total_norm(grads, norm_type)
        for subset in subsets
        if (grads := [parameter.grad for parameter in subset if parameter.grad is not None])
    ]
    norms = [norm.full_tensor() if is_dtensor(norm) else norm for norm in norms]
    total_norm = nn.utils.get_total_norm(norms, norm_type, error_if_nonfinite)
    for subset in subsets:
        nn.utils.clip_grads_with_norm_(subset, max_norm, total_norm)
    return total_norm


def _split_by_mesh(parameters: Tensor | Iterable[Any]) -> list[list[Any]]:
    """Group parameters, or (name, parameter) pairs, by their device mesh or lack of one."""
    subsets: dict[Any, list[Any]] = {}
    for item in [parameters] if isinstance(parameters, Tensor) else parameters:
        parameter = item[1] if isinstance(item, tuple) else item
        subsets.setdefault(getattr(parameter, "device_mesh", None), []).append(item)
    return list(subsets.values())
