"""Every use of Triton's private API. It is an optimization: `kernel[grid](...)` replaces it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mlkernels.utils.torch_private import get_raw_stream

TESTED_VERSIONS = ("3.6", "3.7", "3.8", "3.9")  # Those on which tests/ops/test_launch.py passes.

# It takes a plan's addresses, and returns whether it launched the kernel.
type Launcher = Callable[[Sequence[int]], bool]


def create_launcher(
    kernel: Any,
    compiled: Any,
    program_count: int,
    args: Sequence[Any],
    options: dict[str, Any],
    slots: Sequence[tuple[int, int, int]],
    device_index: int,
) -> Launcher | None:
    """Return a function that repeats `kernel[(program_count,)](*args, **options)` without the JIT.

    `compiled` is that call's result. For each (position, index, byte_offset) of `slots`, the
    function replaces `args[position]` with `pointers[index] + byte_offset`. It launches nothing
    while a launch hook is registered, as Triton's profiler does.

    Returns:
        None in the interpreter, which compiles nothing, and on an untested version of Triton.
    """
    import triton

    if compiled is None or ".".join(triton.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return None
    runtime, run = triton.knobs.runtime, compiled.run
    parameters = list(inspect.signature(kernel.fn).parameters.values())[len(args) :]
    template = [*args, *(options.get(p.name, p.default) for p in parameters)]

    def launch(pointers: Sequence[int]) -> bool:
        enter_hook, exit_hook = runtime.launch_enter_hook, runtime.launch_exit_hook
        # Each is a `HookChain`, unless it was replaced with a function or None.
        if getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook):
            return False
        values = template.copy()
        for position, index, byte_offset in slots:
            values[position] = pointers[index] + byte_offset
        # The closure must reference `compiled`: Triton unloads a kernel when it is collected.
        function, metadata = compiled.function, compiled.packed_metadata
        stream = get_raw_stream(device_index)
        run(program_count, 1, 1, stream, function, metadata, None, None, None, *values)
        return True

    return launch
