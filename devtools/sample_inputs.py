"""Running an op on seeded inputs, and bounding its error against a naive float64 form."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from devtools import DEVICE
from mlkernels import use_backend
from mlkernels.ops.samples import map_floating_point

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT32_TOLERANCE = 2e-5


class RoundingMode(TorchDispatchMode):
    """Rounds the result of every operator, in forward and backward, to the precision of `dtype`.

    The exponent range stays that of float64, so a naive `exp` does not overflow.
    """

    def __init__(self, dtype):
        super().__init__()
        self.mantissa_step = torch.finfo(dtype).eps / 2  # frexp's mantissas are in [0.5, 1).

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:
            return result
        return map_floating_point(self._round, result)

    def _round(self, tensor):
        mantissa, exponent = torch.frexp(tensor)
        mantissa = (mantissa / self.mantissa_step).round() * self.mantissa_step
        return tensor.copy_(torch.ldexp(mantissa, exponent.to(tensor.dtype)))


def make_tensor_factory(dtype=torch.float32, device=DEVICE):
    """Return the `random(*shape)` function that an op info's `make` takes."""
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def run_forward_backward(function, sample):
    """Return the output, followed by each input's gradient under a fixed cotangent."""
    out = sample(function)
    if not out.requires_grad:
        return [out]
    generator = torch.Generator().manual_seed(1)
    cotangent = torch.randn(out.shape, generator=generator).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, sample.inputs, cotangent)]


def assert_accurate(op, naive, sample):
    """Assert that `op`'s output and gradients match those of `naive` in float64.

    In float32 the tolerance is `FLOAT32_TOLERANCE` times the largest entry. In half precision it
    is twice the error of `naive` at that precision, and at least one ulp of the largest entry.
    No tolerance depends on `op`.
    """
    dtype = sample.inputs[0].dtype
    actual = run_forward_backward(op, sample.with_requires_grad())
    expected = baseline = run_forward_backward(naive, sample.with_requires_grad(torch.float64))
    if dtype.itemsize == 2:
        sample_fp64 = sample.with_requires_grad(torch.float64)
        with RoundingMode(dtype):
            baseline = run_forward_backward(naive, sample_fp64)
    with use_backend("torch"), torch.no_grad():
        assert actual[0].dtype == sample(op).dtype

    results = zip(actual, baseline, expected, strict=True)
    for index, (actual_result, baseline_result, expected_result) in enumerate(results):
        assert actual_result.shape == expected_result.shape
        tolerance = 0
        if expected_result.is_floating_point():
            magnitude = _get_max_abs(expected_result)
            tolerance = FLOAT32_TOLERANCE * max(magnitude, 0.1)
            if dtype.itemsize == 2:
                baseline_error = _get_max_abs(
                    (baseline_result - expected_result).nan_to_num(0, 0, 0)
                )
                tolerance = max(tolerance, 2 * baseline_error, torch.finfo(dtype).eps * magnitude)
        error = _get_max_abs(actual_result - expected_result)
        assert error <= tolerance, f"result {index}: error {error:.3g} > tolerance {tolerance:.3g}"


def _get_max_abs(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0
