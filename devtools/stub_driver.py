"""Triton's real JIT and compiler on CPU tensors, with a driver that launches nothing."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from mlkernels import backends, use_backend
from mlkernels.ops._common import launch
from mlkernels.utils import triton_private

STREAM = 7


def _report_supported(device, dtype):
    return None


@contextmanager
def use_stub_driver(on_launch=lambda *args: None):
    """Select Triton, compile for sm_90, and pass each launcher call's arguments to `on_launch`.

    It requires a process without TRITON_INTERPRET.
    """
    stub = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: on_launch,  # Compiled kernels are cached by device.
        get_current_stream=lambda device: STREAM,
        launcher_cls=lambda source, metadata: on_launch,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda name, binary, *_: (object(), hash(binary), 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    with (
        mock.patch.object(driver, "_active", stub),
        mock.patch.object(backends.triton, "get_unsupported_reason", _report_supported),
        mock.patch.object(triton_private, "get_raw_stream", stub.get_current_stream),
        use_backend("triton"),
    ):
        launch.clear_plan_cache()
        try:
            yield
        finally:
            launch.clear_plan_cache()
