"""Every use of Triton's private API. It is an optimization: `kernel[grid](...)` replaces it."""

import inspect
from collections.abc import Callable
from typing import Any

from mlkernels.utils.torch_private import get_raw_stream

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")  # Those on which tests/ops/test_launch.py passes.


def create_launcher(
    kernel: Any,
    program_count: int,
    arg_count: int,
    options: dict[str, Any],
    compiled: Any,
    device_index: int,
) -> Callable[..., bool] | None:
    """Return a function of `args` that does `kernel[(program_count,)](*args, **options)` directly.

    `compiled` is the result of such a call with `arg_count` arguments. The function takes
    addresses for tensors, and returns whether it launched the kernel: it does not while a launch
    hook is registered, as by Triton's profiler.

    Returns:
        None in the interpreter, which compiles nothing, and on an untested version of Triton.
    """
    import triton

    if compiled is None or ".".join(triton.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return None
    runtime, run = triton.knobs.runtime, compiled.run
    parameters = list(inspect.signature(kernel.fn).parameters.values())[arg_count:]
    keywords = tuple(options.get(parameter.name, parameter.default) for parameter in parameters)

    def launch(*args: Any) -> bool:
        try:
            if runtime.launch_enter_hook.calls or runtime.launch_exit_hook.calls:
                return False
        except AttributeError:  # A function has replaced the `HookChain`.
            return False
        # The closure must reference `compiled`: Triton unloads a kernel when it is collected.
        function, metadata = compiled.function, compiled.packed_metadata
        stream = get_raw_stream(device_index)
        run(program_count, 1, 1, stream, function, metadata, None, None, None, *args, *keywords)
        return True

    return launch
