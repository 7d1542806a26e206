"""Backend selection: `use_backend`, then `MLKERNELS_BACKEND`, then tuning tables, then defaults."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch.compiler import is_compiling

from mlkernels.backends import cuda, triton, tuning
from mlkernels.backends import device as device_module
from mlkernels.backends.device import get_device_properties
from mlkernels.utils.torch_private import assume_constant_result, is_tf32_enabled

BACKEND_ENV_VAR = "MLKERNELS_BACKEND"
MAX_CACHED_SELECTIONS = 4096
_REQUESTS = ("auto", "triton", "cuda", "torch")
_KERNEL_BACKENDS = {"triton": triton, "cuda": cuda}

# `os.environ.get` takes 1 µs for a missing key, on every op call; its underlying dict does not.
_ENCODED_ENVIRON = os.environ._data  # type: ignore[attr-defined]
_ENCODED_ENV_VAR = os.environ.encodekey(BACKEND_ENV_VAR)


@dataclass(frozen=True)
class OpSpec:
    """The kernel backends of an op. Every op also has the "torch" backend."""

    backends: tuple[str, ...]
    needs_tensor_cores: bool = False  # Without them, the default is the "torch" backend.


OP_REGISTRY: dict[str, OpSpec] = {}


class _Override:
    """One active `use_backend` block. It compares by identity, so blocks may exit in any order."""

    def __init__(self, backend: str | None) -> None:
        self.backend = backend


# Process-wide, because activation checkpointing reruns forward on autograd's thread.
_overrides = [_Override(None)]


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Force a backend on the ops that have it, in the whole process.

    With activation checkpointing, the block must include the backward pass. Of blocks that
    overlap, on one thread or several, the active one that was entered last applies.

    Args:
        backend: "triton", "cuda" or "torch"; or "auto" for automatic selection.

    Raises:
        ValueError: If `backend` is none of these.
    """
    override = _Override(_validate_request(backend, "use_backend"))
    _overrides.append(override)
    try:
        yield
    finally:
        _overrides.remove(override)


def get_requested_backend() -> str:
    """Return the backend that `use_backend` or the environment forces, or "auto"."""
    if backend := _overrides[-1].backend:
        return backend
    if _ENCODED_ENV_VAR not in _ENCODED_ENVIRON:
        return "auto"
    return _validate_request(os.environ.get(BACKEND_ENV_VAR) or "auto", BACKEND_ENV_VAR)


def select_backend(
    op: str,
    request: str,
    device: torch.device,
    dtype: torch.dtype,
    unsupported_reason: str | None = None,
    sizes: tuple[int, ...] = (),
) -> str:
    """Return the backend for one call of `op`.

    Args:
        op: A key of `OP_REGISTRY`.
        request: The result of `get_requested_backend`.
        device: The device of the op's tensors.
        dtype: Their dtype.
        unsupported_reason: Why no kernel supports the call's arguments, if so.
        sizes: The problem sizes, for the tuning tables. A traced call ignores them, so that the
            graph gets no guard on a size.

    Raises:
        RuntimeError: If `request` forces a backend that cannot run the call.
    """
    if not is_compiling():
        # All mutable state that a selection depends on. An emulator replaces the three functions.
        settings = (
            dtype is torch.float32 and is_tf32_enabled(),
            tuning.state.generation,
            triton.get_unsupported_reason,
            cuda.get_unsupported_reason,
            device_module._query_device_properties,
        )
        try:
            return _select_cached(op, request, device, dtype, unsupported_reason, sizes, settings)
        except TypeError:  # Symbolic sizes, as `make_fx` has them, are not hashable.
            pass
    return _select_uncached(op, request, device, dtype, unsupported_reason, ())


@lru_cache(maxsize=MAX_CACHED_SELECTIONS)
def _select_cached(
    op: str,
    request: str,
    device: torch.device,
    dtype: torch.dtype,
    unsupported_reason: str | None,
    sizes: tuple[int, ...],
    settings: object,
) -> str:
    tuning.record_op_lookup(op, device, dtype, sizes)
    return _select_uncached(op, request, device, dtype, unsupported_reason, sizes)


@assume_constant_result
def _select_uncached(
    op: str,
    request: str,
    device: torch.device,
    dtype: torch.dtype,
    unsupported_reason: str | None,
    sizes: tuple[int, ...],
) -> str:
    if request == "torch":
        return request
    if request in OP_REGISTRY[op].backends:
        if reason := unsupported_reason or get_unsupported_reason(request, device, dtype):
            raise RuntimeError(
                f"{op} cannot run on the {request!r} backend: {reason}. "
                'Use automatic selection, or use_backend("torch").'
            )
        return request
    if unsupported_reason is None and device.type == "cuda":
        for backend in get_backend_priority(op, device):
            if not get_skip_reason(op, backend, device, dtype, sizes):
                return backend
    return "torch"


def get_backend_priority(op: str, device: torch.device) -> list[str]:
    """Return `op`'s kernel backends in default order. Triton has no tensor cores before sm_80."""
    is_triton_first = get_device_properties(device).capability >= 80
    order = ("triton", "cuda") if is_triton_first else ("cuda", "triton")
    return [backend for backend in order if backend in OP_REGISTRY[op].backends]


def get_unsupported_reason(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why `backend` cannot run on tensors of `device` and `dtype`, or None."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"it has no {dtype} kernels"
    return _KERNEL_BACKENDS[backend].get_unsupported_reason(device, dtype)


def get_skip_reason(
    op: str, backend: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...] = ()
) -> str | None:
    """Return why automatic selection skips the kernel backend `backend`, or None."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a GPU"
    if error := tuning.get_backend_error(op, backend, device, dtype):
        return f"it failed in `mlkernels tune`: {error}"
    ranking = _get_measured_ranking(op, device, dtype, sizes)
    if backend in ranking:
        for faster in ranking[: ranking.index(backend)]:
            if faster == "torch" or not get_skip_reason(op, faster, device, dtype, sizes):
                return f"{faster} was measured to be faster"
    elif ranking[:1] == ["torch"]:
        return "torch was measured to be the fastest"
    elif lacks_tensor_cores(op, backend, device, dtype):
        return f"it would use no tensor cores for {dtype} here"
    return get_unsupported_reason(backend, device, dtype)


def lacks_tensor_cores(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `op` needs tensor cores to compete with torch, and `backend` would use none."""
    # The CUDA C++ kernels are all matmuls, slower than cuBLAS without tensor cores.
    needs_tensor_cores = OP_REGISTRY[op].needs_tensor_cores or backend == "cuda"
    return needs_tensor_cores and not _KERNEL_BACKENDS[backend].has_tensor_cores(device, dtype)


def _get_measured_ranking(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]
) -> list[str]:
    entry = tuning.find_backend_entry(op, device, dtype, sizes)
    backends = ("torch", *OP_REGISTRY[op].backends)
    return [name for name in entry.ranking if name in backends] if entry else []


def _validate_request(backend: str, source: str) -> str:
    if backend not in _REQUESTS:
        raise ValueError(f"{source} got {backend!r}; expected one of {', '.join(_REQUESTS)}")
    return backend
