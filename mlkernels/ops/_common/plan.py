"""A planner's steps as one straight-line Python function, which has no per-step overhead.

Tensor i is the local variable `t{i}`, and its address `p{i}`. Every other value is a global, so
the source contains no argument's text, and signatures with the same steps share their bytecode:

    def run(tensors, pointers):
        t0, t1, = tensors
        p0, p1, = pointers
        tensors.clear()
        t2 = c0(); p2 = t2.data_ptr()
        c1.launch(p0, p1, p2, c2) or c1.run_jit(t0, t1, t2, c2)
        del t0, t1
        return [t2]
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.steps import KernelLaunch, Steps, TorchCall
from mlkernels.ops._common.tensor_spec import TensorSpec

# It takes the input tensors, which it removes from their list, and their addresses.
type Plan = Callable[[list[Tensor], list[int]], list[Any]]


def build_plan(planner: Callable[..., Steps[Any]], args: Sequence[Any]) -> Plan:
    """Return the function that runs what `planner(*args)` yields. It holds no tensor.

    A workspace is allocated just before its first use, and every tensor is released after its last.
    """
    steps, results = _collect_steps(planner(*args))
    writer = _PlanWriter([arg for arg in args if isinstance(arg, TensorSpec)])
    last_uses = {spec: step for step in steps for spec in _get_bases(step.args)}
    for spec in _get_bases(results):
        last_uses.pop(spec, None)
    for step in steps:
        writer.write_step(step)
        writer.write_release([spec for spec, last_use in last_uses.items() if last_use is step])
    writer.write_return(results)
    exec(_compile_source("\n    ".join(writer.lines)), writer.constants)
    return writer.constants.pop("run")


class _PlanWriter:
    def __init__(self, inputs: list[TensorSpec]) -> None:
        self.indices = {spec: index for index, spec in enumerate(inputs)}
        self.constants: dict[str, Any] = {}
        self.lines = [
            "def run(tensors, pointers):",
            "".join(f"t{index}, " for index in range(len(inputs))) + "= tensors",
            "".join(f"p{index}, " for index in range(len(inputs))) + "= pointers",
            "tensors.clear()",
        ]

    def write_step(self, step: KernelLaunch | TorchCall) -> None:
        tensors = ", ".join(map(self._format_tensor, step.args))
        if isinstance(step, TorchCall):
            self._write_assignment(step.out, f"{self._add_constant(step.function)}({tensors})")
        elif step.program_count:
            name = self._add_constant(step)
            pointers = ", ".join(map(self._format_pointer, step.args))
            self.lines.append(f"{name}.launch({pointers}) or {name}.run_jit({tensors})")

    def write_release(self, specs: list[TensorSpec]) -> None:
        if specs:
            self.lines.append("del " + ", ".join(map(self._format_tensor, specs)))

    def write_return(self, results: Sequence[TensorSpec | None]) -> None:
        tensors = ", ".join(map(self._format_tensor, results))
        self.lines.append(f"return [{tensors}]")

    def _format_tensor(self, value: Any) -> str:
        """Return the expression of an argument. A workspace's first use allocates it."""
        if not isinstance(value, TensorSpec):
            return self._add_constant(value)
        if (base := value.base) not in self.indices:
            sizes = base.shape or [()]  # Separate arguments parse faster than one tuple.
            allocate = partial(torch.empty, *sizes, dtype=base.dtype, device=base.device)
            self._write_assignment(base, f"{self._add_constant(allocate)}()")
        name = f"t{self.indices[base]}"
        if value is base:
            return name
        shape, strides, offset = map(
            self._add_constant, (value.shape, value.stride(), value.offset)
        )
        return f"{name}.as_strided({shape}, {strides}, {name}.storage_offset() + {offset})"

    def _format_pointer(self, value: Any) -> str:
        if not isinstance(value, TensorSpec):
            return self._add_constant(value)
        name, byte_offset = f"p{self.indices[value.base]}", value.offset * value.itemsize
        return f"{name} + {self._add_constant(byte_offset)}" if byte_offset else name

    def _write_assignment(self, spec: TensorSpec | None, expression: str) -> None:
        if spec is not None:
            index = self.indices.setdefault(spec, len(self.indices))
            expression = f"t{index} = {expression}; p{index} = t{index}.data_ptr()"
        self.lines.append(expression)

    def _add_constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name


@lru_cache(maxsize=256)
def _compile_source(source: str) -> CodeType:
    return compile(source, "<mlkernels plan>", "exec")


def _get_bases(values: Sequence[Any]) -> list[TensorSpec]:
    return [value.base for value in values if isinstance(value, TensorSpec)]


def _collect_steps(generator: Steps[Any]) -> tuple[list[KernelLaunch | TorchCall], Sequence[Any]]:
    steps = []
    try:
        while True:
            steps.append(next(generator))
    except StopIteration as stop:
        return steps, stop.value or ()
