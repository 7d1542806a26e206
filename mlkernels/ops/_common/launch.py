"""The Triton launch path: plan once for a signature, then launch the compiled kernels directly.

A planner is a generator function. It receives a `TensorSpec` for each tensor argument, so it can
depend on nothing but the signature. It yields a `KernelLaunch` for each kernel and a `TorchCall`
for each PyTorch operator, and may return a sequence of the `TensorSpec`s to give to the caller.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mlkernels.backends import tuning
from mlkernels.ops._common.steps import (
    Allocation,
    KernelLaunch,
    Steps,
    TorchCall,
    enumerate_specs,
    get_view,
)
from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.utils.torch_private import get_current_device_index, is_tf32_enabled

__all__ = ["KernelLaunch", "Launches", "clear_plan_cache", "run_planner"]

MAX_CACHED_PLANS = 4096
SCALAR_TYPES = frozenset((type(None), int, float, bool, str))  # Faster than `isinstance`.
_ALIGNMENT = 16  # Triton specializes a pointer on whether it is a multiple of 16 bytes.

type Launches = Steps[None]

_plans: dict[tuple[Any, ...], "_Plan"] = {}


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
    plan = _plans.get(key)
    if plan is None:
        if validate is not None:
            validate()
        if len(_plans) >= MAX_CACHED_PLANS:
            _plans.clear()
        plan = _plans[key] = _Plan(planner, args)
    args.clear()
    del arg
    return plan.run(tensors, pointers)


def clear_plan_cache() -> None:
    """Discard every cached plan."""
    _plans.clear()


class _Plan:
    """The steps for one signature. It holds no tensor.

    A workspace is allocated just before its first use, and every tensor is released after its last.
    """

    def __init__(self, planner: Callable[..., Steps[Any]], args: Sequence[Any]) -> None:
        args = [tuple(arg) if type(arg) is list else arg for arg in args]
        args = [TensorSpec.from_tensor(arg) if isinstance(arg, Tensor) else arg for arg in args]
        index_of = {spec: index for index, (_, spec) in enumerate(enumerate_specs(tuple(args)))}
        if len(devices := {spec.device for spec in index_of}) > 1:
            raise ValueError(f"expected tensors on one device, got {sorted(map(str, devices))}")
        self.device_index, input_count = devices.pop().index, len(index_of)

        planned_steps, results = _collect_steps(planner(*args))
        steps: list[Allocation | KernelLaunch | TorchCall] = []
        last_use: dict[int, KernelLaunch | TorchCall] = {}

        def allocate_bases(values: tuple[Any, ...]) -> list[TensorSpec]:
            bases = [spec.base for _, spec in enumerate_specs(values)]
            for spec in bases:
                if spec not in index_of:
                    index_of[spec] = len(index_of)
                    steps.append(Allocation(spec))
            return bases

        for step in planned_steps:
            bases = allocate_bases(step.args)
            if isinstance(step, TorchCall) and step.out is not None:
                index_of[step.out] = len(index_of)
            if isinstance(step, TorchCall) or step.program_count:
                last_use |= {index_of[spec]: step for spec in bases}
                steps.append(step)
        allocate_bases(tuple(results or ()))  # No step writes an empty result.

        self.results = [
            (spec, -1 if spec is None else index_of[spec.base]) for spec in results or ()
        ]
        for _, index in self.results:
            last_use.pop(index, None)
        for plan_step in steps:
            plan_step.bind(index_of)
        self.steps = [(s.run, [i for i, last in last_use.items() if last is s]) for s in steps]
        self.padding: list[Any] = [None] * (len(index_of) - input_count)

    def run(self, tensors: list[Any], pointers: list[int]) -> list[Any]:
        if self.device_index is not None and self.device_index != get_current_device_index():
            with torch.cuda.device(self.device_index):
                return self.run(tensors, pointers)
        tensors += self.padding
        pointers += self.padding
        for run_step, released_indices in self.steps:
            run_step(tensors, pointers)
            for index in released_indices:
                tensors[index] = None
        return [
            None
            if spec is None
            else tensors[i]
            if spec.base is spec
            else get_view(tensors[i], spec)
            for spec, i in self.results
        ]


def _collect_steps[Result](
    generator: Steps[Result],
) -> tuple[list[KernelLaunch | TorchCall], Result]:
    steps = []
    try:
        while True:
            steps.append(next(generator))
    except StopIteration as stop:
        return steps, stop.value
