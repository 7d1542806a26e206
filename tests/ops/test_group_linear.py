import pytest
import torch
from torch.testing import assert_close

from devtools import DEVICE
from devtools.op_infos.group_linear import make, naive
from devtools.sample_inputs import make_tensor_factory
from mlkernels import use_backend
from mlkernels.ops import group_linear
from tests.harness import backend_context


def test_large_groups_without_gradients():
    call = make(make_tensor_factory(), B=9, G=3, N=1000)
    assert_close(call(group_linear), call.with_requires_grad(torch.float64)(naive).float())


def test_group_of_ten_thousand(backend):
    call = make(make_tensor_factory(), B=1, G=1, N=10_000, D=16)
    assert_close(call(group_linear), call.with_requires_grad(torch.float64)(naive).float())


def test_autocast_gives_float32_parameter_gradients(backend):
    h, weight, bias = make(make_tensor_factory()).with_requires_grad().args
    with torch.autocast(DEVICE.type, torch.float16):
        out = group_linear(h, weight, bias)
    expected = naive(h, weight, bias)
    assert out.dtype == torch.float16
    assert_close(out.float(), expected, rtol=5e-3, atol=2e-2)
    grads = [torch.autograd.grad(y.sum(), (h, weight, bias)) for y in (out, expected)]
    assert_close(*grads, rtol=5e-3, atol=2e-2)


@pytest.mark.parametrize("is_strided", [False, True])
def test_call_without_gradients_equals_the_call_with_them(is_strided):
    """The former is one cached plan, which must follow each change of arguments and autocast."""
    tensors = make(make_tensor_factory(), G=3, N=20).args
    if is_strided:
        tensors = [torch.stack([t, t], -1)[..., 1] for t in tensors]
    h, weight, full_bias = (t.requires_grad_() for t in tensors)
    with backend_context("triton"):
        for bias, group_size, is_autocast in [
            (full_bias, None, False),
            (full_bias, None, True),
            (full_bias, 10, False),
            (None, None, False),
        ]:
            with torch.autocast(DEVICE.type, torch.float16, enabled=is_autocast):
                expected = group_linear(h, weight, bias, group_size=group_size)
                with torch.no_grad():
                    actual = group_linear(h, weight, bias, group_size=group_size)
            assert expected.requires_grad
            assert_close(actual, expected, rtol=0, atol=0)


def test_invalid_call_raises_after_a_similar_valid_call():
    h, weight, bias = make(make_tensor_factory(), G=3, N=3).args
    with backend_context("triton"):
        with torch.autocast(DEVICE.type, torch.float16):
            group_linear(h.half(), weight, bias)
        group_linear(h, weight, bias, group_size=1)
        for _ in range(2):  # A failed call caches nothing.
            with pytest.raises(TypeError, match="one floating-point dtype"):
                group_linear(h.half(), weight, bias)
            with pytest.raises(TypeError, match="group_size must be an integer"):
                group_linear(h, weight, bias, group_size=True)
            with pytest.raises(TypeError, match="bias must be a tensor"):
                group_linear(h, weight, 1.0, group_size=1)
            with pytest.raises(ValueError, match="with N = 3"):
                group_linear(h, weight, bias[:2], group_size=1)


def test_planned_call_falls_back_to_the_selected_backend(monkeypatch):
    """On a GPU every call without gradients is planned, including those that Triton cannot run."""
    monkeypatch.setattr("mlkernels.ops._group_linear.op.can_plan_call", lambda *_: True)
    call = make(make_tensor_factory(torch.float64))
    assert_close(call(group_linear), call(naive))
    with use_backend("triton"), pytest.raises(RuntimeError, match=r"no torch\.float64 kernels"):
        call(group_linear)


def test_group_size_that_leaves_classes_without_a_group_raises():
    with pytest.raises(ValueError, match="got G = 3 and group_size = 6"):
        make(make_tensor_factory(), G=3, N=20, group_size=6)(group_linear)


@pytest.mark.parametrize("dimension", ["G", "N", "D"])
def test_size_past_the_limit_raises(dimension):
    call = make(make_tensor_factory(device="meta"), **{dimension: 2**24 + 1})
    with pytest.raises(ValueError, match=f"{dimension} must be from 1 to 16,777,216"):
        call(group_linear)


def test_first_and_second_derivatives_of_large_groups():
    """From this size on, the CPU has its own backward pass."""
    inputs = make(make_tensor_factory(), B=2, G=3, N=1100, D=96).with_requires_grad(torch.float64)
    results = []
    for function in (group_linear, naive):
        loss = inputs(function).mul_(2).square().sum()
        grads = torch.autograd.grad(loss, inputs.args, create_graph=True)
        results.append([*grads, *torch.autograd.grad(grads[0].square().sum(), inputs.args)])
    assert_close(*results)
