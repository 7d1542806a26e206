"""Comparison of a backend with the float64 reference, for `check` and `tune`."""

import torch
from torch import Tensor

from mlkernels import ops
from mlkernels.backends import use_backend
from mlkernels.backends.triton import allows_tf32
from mlkernels.ops.samples import SampleInput

# An op's maximum error, relative to the largest element of a result.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# TF32 has float16's mantissa, but tensor cores truncate to it, and every input is affected.
_TF32_TOLERANCE = 1.5e-2


def get_tolerance(device: torch.device, dtype: torch.dtype) -> float:
    """Return an op's maximum relative error, under the current TF32 setting."""
    return _TF32_TOLERANCE if dtype == torch.float32 and allows_tf32(device) else TOLERANCES[dtype]


def get_native_dtypes(device: torch.device) -> list[torch.dtype]:
    """Return the dtypes that `device` computes in: float32, then float16, then bfloat16."""
    if device.type != "cuda":
        return [torch.float32]
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return [dtype for dtype in TOLERANCES if has_bfloat16 or dtype != torch.bfloat16]


def compute_results(
    op: str, sample: SampleInput, backend: str, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """Return the output and input gradients of the op named `op`, optionally cast to `dtype`."""
    if dtype is not None:
        sample = sample.map(lambda t: t.detach().to(dtype).requires_grad_(t.requires_grad))
    with use_backend(backend):
        output = sample(getattr(ops, op))
        if op == "linear_assignment":  # Ties change the matching, but not its total cost.
            return [sample.inputs[0].detach().gather(2, output[..., None]).double().sum((1, 2))]
        if not output.requires_grad:
            return [output]
        generator = torch.Generator(output.device).manual_seed(1)
        grad_output = torch.randn(output.shape, generator=generator, device=output.device)
        grad_output = grad_output.bfloat16().to(output.dtype)  # The same values in every dtype.
        return [output.detach(), *torch.autograd.grad(output, sample.inputs, grad_output)]


def compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest error of any result, relative to that result's largest element."""
    pairs = zip(actual, expected, strict=True)
    errors = [(a.double() - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()
