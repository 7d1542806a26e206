"""Cross-compiles the ops' Triton launches without a GPU, and reports their resource usage.

It requires a process without TRITON_INTERPRET, and patches private names of Triton 3.6 and 3.9.
"""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import KernelInterface, driver

from mlkernels import backends, use_backend
from mlkernels.backends.device import H100, DeviceProperties
from mlkernels.ops._common.launch import clear_plan_cache

# One GPU for each architecture. The compiler does not enforce the shared memory limit.
DEVICE_PROPERTIES = {
    "sm_75": DeviceProperties(75, 40, 64 * 1024),
    "sm_80": DeviceProperties(80, 108, 163 * 1024),
    "sm_86": DeviceProperties(86, 82, 99 * 1024),
    "sm_89": DeviceProperties(89, 128, 99 * 1024),
    "sm_90": H100,
    "sm_100": DeviceProperties(100, 148, 227 * 1024),
    "sm_120": DeviceProperties(120, 170, 99 * 1024),
    "gfx942": DeviceProperties(80, 304, 64 * 1024, is_amd=True),
}
_TENSOR_CORE_PATTERN = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma)")


@dataclass(frozen=True)
class CompiledLaunch:
    kernel: str
    grid: tuple[int, ...]
    shared_bytes: int
    registers: int
    spill_bytes: int
    tensor_core_ops: frozenset[str]
    has_dot: bool  # Whether the source has a `tl.dot`.
    compiled: object = field(default=None, repr=False)  # Triton's `CompiledKernel`.


@contextmanager
def intercept_launches(arch, on_launch):
    """Run ops on meta tensors as if on `arch`, calling `on_launch(kernel, grid, args, kwargs)`."""

    def get_launcher(kernel, grid):
        return lambda *args, **kwargs: on_launch(kernel, grid, args, kwargs)

    with (
        mock.patch.object(
            backends.device, "_query_device_properties", return_value=DEVICE_PROPERTIES[arch]
        ),
        mock.patch.object(backends.triton, "get_unsupported_reason", return_value=None),
        mock.patch.object(KernelInterface, "__getitem__", get_launcher),
        use_backend("triton"),
    ):
        clear_plan_cache()  # Plans depend on the device properties, which are replaced here.
        try:
            yield
        finally:
            clear_plan_cache()


@contextmanager
def compile_only(arch):
    """Yield a list that receives a `CompiledLaunch` for each launch. No kernel runs."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("compile_only requires a process without TRITON_INTERPRET")
    launches = []

    def compile_kernel(kernel, grid, args, kwargs):
        launches.append(_describe_launch(kernel.run(*args, grid=grid, warmup=True, **kwargs), grid))

    with (
        mock.patch.object(driver, "_active", _StubDriver(arch)),
        intercept_launches(arch, compile_kernel),
    ):
        yield launches


@dataclass(frozen=True)
class _StubDriver:
    """The driver methods that the JIT calls before a launch."""

    arch: str

    def get_current_target(self):
        if DEVICE_PROPERTIES[self.arch].is_amd:
            return GPUTarget("hip", self.arch, 64)
        return GPUTarget("cuda", DEVICE_PROPERTIES[self.arch].capability, 32)

    def get_current_device(self):
        return self.arch  # Kernels are cached by device.

    def get_current_stream(self, device):
        return 0


def _describe_launch(kernel, grid):
    """Read instructions from the PTX, because disassembling a cubin takes half a second."""
    if "amdgcn" in kernel.asm:
        assembly = resource_usage = kernel.asm["amdgcn"]
        labels = ".vgpr_count:", ".private_segment_fixed_size:"
    else:
        assembly, resource_usage = kernel.asm["ptx"], run_cuobjdump(kernel, "-res-usage")
        labels = "REG:", "STACK:"
    registers, spill_bytes = (int(re.search(rf"{s}\s*(\d+)", resource_usage)[1]) for s in labels)
    return CompiledLaunch(
        kernel=kernel.name,
        grid=grid,
        shared_bytes=kernel.metadata.shared,
        registers=registers,
        spill_bytes=spill_bytes,
        tensor_core_ops=frozenset(_TENSOR_CORE_PATTERN.findall(assembly)),
        has_dot="tt.dot" in kernel.asm["ttir"],
        compiled=kernel,
    )


def run_cuobjdump(kernel, option):
    """Return the output of `cuobjdump option` for a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        environment = {"PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)
