"""The Triton launch path: plan once for a signature, then launch the compiled kernels directly.

A planner is a generator function. It receives a `TensorSpec` for each tensor argument, so it can
depend on nothing but the signature. It yields a `KernelLaunch` for each kernel and a `TorchCall`
for each PyTorch operator, and may return a sequence of the `TensorSpec`s to give to the caller.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mlkernels.backends import tuning
from mlkernels.ops._common.plan import Plan, build_plan
from mlkernels.ops._common.steps import KernelLaunch, Steps
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.utils.torch_private import get_current_device_index, is_tf32_enabled

__all__ = ["KernelLaunch", "Launches", "clear_plan_cache", "run_planner"]

MAX_CACHED_PLANS = 4096
SCALAR_TYPES = frozenset((type(None), int, float, bool, str))  # Faster than `isinstance`.
_ALIGNMENT = 16  # Triton specializes a pointer on whether it is a multiple of 16 bytes.

type Launches = Steps[None]

_plans: dict[tuple[Any, ...], tuple[Plan, int | None]] = {}


def run_planner(
    planner: Callable[..., Steps[Any]],
    args: list[Any],
    validate: Callable[[], None] | None = None,
) -> list[Any]:
    """Run what `planner(*args)` yields on the current stream, and return the planner's tensors.

    The tensors in `args` must be on one device. Others must be hashable; a list becomes a tuple.
    `args` is emptied, so that a tensor with no other reference is freed after its last use.
    `validate` runs before a new signature is planned, so it must depend on the signature alone.
    """
    signature: list[Any] = [planner, is_tf32_enabled(), tuning.state.generation]
    tensors, pointers = [], []
    for arg in args:
        cls = type(arg)
        if (
            cls is Tensor
            or cls is Parameter
            or (cls not in SCALAR_TYPES and isinstance(arg, Tensor))
        ):
            pointer = arg.data_ptr()
            tensors.append(arg)
            pointers.append(pointer)
            layout = arg.is_contiguous() or arg.stride()
            signature += arg.dtype, arg.shape, layout, pointer % _ALIGNMENT, arg.device
        else:  # With the type, because 1, 1.0 and True are equal but compile differently.
            signature += cls, tuple(arg) if cls is list else arg
    key = tuple(signature)
    entry = _plans.get(key)
    if entry is None:
        if validate is not None:
            validate()
        if len(_plans) >= MAX_CACHED_PLANS:
            _plans.clear()
        entry = _plans[key] = _plan_call(planner, args)
    args.clear()
    del arg
    plan, device_index = entry
    if device_index is None or device_index == get_current_device_index():
        return plan(tensors, pointers)
    with torch.cuda.device(device_index):
        return plan(tensors, pointers)


def clear_plan_cache() -> None:
    """Discard every cached plan."""
    _plans.clear()


def _plan_call(planner: Callable[..., Steps[Any]], args: list[Any]) -> tuple[Plan, int | None]:
    """Return the plan, and the index of its device."""
    devices = {arg.device for arg in args if isinstance(arg, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"expected tensors on one device, got {sorted(map(str, devices))}")
    args = [tuple(arg) if type(arg) is list else arg for arg in args]
    specs = [TensorSpec.from_tensor(arg) if isinstance(arg, Tensor) else arg for arg in args]
    return build_plan(planner, specs), devices.pop().index
