"""The steps that a planner yields, and how each one runs on a plan's list of tensors."""

import threading
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.utils.triton_private import Launcher, create_launcher

# Triton's JIT is not thread-safe. Concurrent first calls each compile the kernel, and all copies
# but the last are evicted from its cache and unloaded.
_JIT_LOCK = threading.RLock()

type Steps[Result] = Generator[KernelLaunch | TorchCall, None, Result]


class KernelLaunch:
    """`kernel[(program_count,)](*args, **options)`, with `TensorSpec`s in place of tensors.

    Tensors are positional. `options` are the remaining parameters and the compiler options.
    """

    def __init__(self, kernel: Any, program_count: int, *args: Any, **options: Any) -> None:
        self.kernel, self.program_count, self.args = kernel, program_count, args
        self.options = {"enable_fp_fusion": True, **options}  # Off by default from Triton 3.10.
        self._launcher: Launcher | None = None

    def bind(self, index_of: Mapping[TensorSpec, int]) -> None:
        """Resolve each `TensorSpec` to the index of its base tensor."""
        self._specs = [(p, arg, index_of[arg.base]) for p, arg in enumerate_specs(self.args)]

    def run(self, tensors: list[Any], pointers: list[int]) -> None:
        if self._launcher is None or not self._launcher(pointers):
            self._run_jit(tensors)

    def _run_jit(self, tensors: list[Any]) -> None:
        args = list(self.args)
        for position, spec, index in self._specs:
            args[position] = get_view(tensors[index], spec)
        with _JIT_LOCK:
            compiled = self.kernel[(self.program_count,)](*args, **self.options)
            if self._launcher is None:
                slots = [(p, index, spec.offset * spec.itemsize) for p, spec, index in self._specs]
                launch = self.kernel, compiled, self.program_count, self.args, self.options
                self._launcher = create_launcher(*launch, slots, self._specs[0][1].device.index)


class TorchCall:
    """`out = function(*args)`, such as a cuBLAS matmul, with `TensorSpec`s in place of tensors.

    `function` must return a newly allocated tensor as `out` describes it, unless `out` is None.
    """

    def __init__(
        self, out: TensorSpec | None, function: Callable[..., Any], *args: TensorSpec
    ) -> None:
        self.out, self.function, self.args = out, function, args

    def bind(self, index_of: Mapping[TensorSpec, int]) -> None:
        """Resolve each `TensorSpec` to the index of its base tensor."""
        self._indices = [index_of[spec.base] for spec in self.args]
        self._has_views = any(spec.base is not spec for spec in self.args)
        self._out_index = None if self.out is None else index_of[self.out]

    def run(self, tensors: list[Any], pointers: list[int]) -> None:
        args = map(tensors.__getitem__, self._indices)
        out = self.function(*(map(get_view, args, self.args) if self._has_views else args))
        if (index := self._out_index) is not None:
            tensors[index], pointers[index] = out, out.data_ptr()


class Allocation:
    """The allocation of a workspace, which a plan inserts before the workspace's first use."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec
        sizes = spec.shape or [()]  # Separate arguments parse faster than one tuple.
        self._allocate = partial(torch.empty, *sizes, dtype=spec.dtype, device=spec.device)

    def bind(self, index_of: Mapping[TensorSpec, int]) -> None:
        """Resolve the workspace to its index."""
        self._index = index_of[self._spec]

    def run(self, tensors: list[Any], pointers: list[int]) -> None:
        tensors[self._index] = out = self._allocate()
        pointers[self._index] = out.data_ptr()


def enumerate_specs(args: tuple[Any, ...]) -> list[tuple[int, TensorSpec]]:
    """Return the position and value of each `TensorSpec` in `args`."""
    return [(position, arg) for position, arg in enumerate(args) if isinstance(arg, TensorSpec)]


def get_view(base: Tensor, spec: TensorSpec) -> Tensor:
    """Return the tensor that `spec` describes, given that of `spec.base`."""
    if spec.base is spec:
        return base
    return base.as_strided(spec.shape, spec.stride(), base.storage_offset() + spec.offset)
