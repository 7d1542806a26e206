"""The steps that a planner yields."""

import threading
from collections.abc import Callable, Generator
from typing import Any

from mlkernels.ops._common.tensor_spec import TensorSpec
from mlkernels.utils.triton_private import create_launcher

# Triton's JIT is not thread-safe. Concurrent first calls each compile the kernel, and all copies
# but the last are evicted from its cache and unloaded.
_JIT_LOCK = threading.RLock()

type Steps[Result] = Generator[KernelLaunch | TorchCall, None, Result]


class KernelLaunch:
    """`kernel[(program_count,)](*args, **options)`, with `TensorSpec`s in place of tensors.

    Tensors are positional. `options` are the remaining parameters and the compiler options.

    Attributes:
        launch: Takes `args` with addresses for tensors, and returns whether it launched the
            compiled kernel. If not, the caller must call `run_jit`.
    """

    def __init__(self, kernel: Any, program_count: int, *args: Any, **options: Any) -> None:
        self.kernel, self.program_count, self.args = kernel, program_count, args
        self.options = {"enable_fp_fusion": True, **options}  # Off by default from Triton 3.10.
        self.launch: Callable[..., bool] = _decline_launch

    def run_jit(self, *args: Any) -> None:
        """Launch through Triton's public API, with tensors, and set `launch` for later calls."""
        with _JIT_LOCK:
            compiled = self.kernel[(self.program_count,)](*args, **self.options)
            if self.launch is _decline_launch:
                device = next(arg.device for arg in self.args if isinstance(arg, TensorSpec))
                call = self.kernel, self.program_count, len(args), self.options
                self.launch = create_launcher(*call, compiled, device.index) or _decline_launch


class TorchCall:
    """`out = function(*args)`, such as a cuBLAS matmul, with `TensorSpec`s in place of tensors.

    `function` must return a newly allocated tensor as `out` describes it, unless `out` is None.
    """

    def __init__(
        self, out: TensorSpec | None, function: Callable[..., Any], *args: TensorSpec
    ) -> None:
        self.out, self.function, self.args = out, function, args


def _decline_launch(*args: Any) -> bool:
    return False
