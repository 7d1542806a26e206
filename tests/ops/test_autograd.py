"""Every op under autograd, autocast and `torch.func`."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from devtools import DEVICE
from devtools.sample_inputs import make_tensor_factory, run_forward_backward
from mlkernels import ops
from mlkernels.ops.samples import build_sample


@pytest.fixture
def sample(op_info, op):
    sample = op_info.make(make_tensor_factory()).with_requires_grad()
    if not sample(op).requires_grad:
        pytest.skip("the op has no gradient")
    return sample


def test_repeated_backward_is_deterministic_and_preserves_inputs(op_info, op, op_backend, sample):
    original_inputs = [t.detach().clone() for t in sample.inputs]
    loss = sample(op).sum()
    first = torch.autograd.grad(loss, sample.inputs, retain_graph=True)
    assert_close(torch.autograd.grad(loss, sample.inputs), first, rtol=0, atol=0)
    assert_close(sample.inputs, original_inputs, rtol=0, atol=0)
    sample_fp64 = sample.with_requires_grad(torch.float64)
    expected = torch.autograd.grad(sample_fp64(op_info.naive).sum(), sample_fp64.inputs)
    assert_close(first, [grad.float() for grad in expected])


def test_only_one_input_requires_grad(op, op_backend, sample):
    expected = torch.autograd.grad(sample(op).square().sum(), sample.inputs)
    for index, grad in enumerate(expected):
        partial = sample.map(torch.Tensor.detach)
        leaf = partial.inputs[index].requires_grad_()
        assert_close(torch.autograd.grad(partial(op).square().sum(), leaf)[0], grad)


def compute_second_order_gradients(function, sample):
    grads = torch.autograd.grad(sample(function).square().sum(), sample.inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), sample.inputs)


def test_second_order_is_correct_or_raises(op_info, op, op_backend, sample):
    if op_backend == "torch":
        sample = sample.with_requires_grad(torch.float64)
        assert_close(
            compute_second_order_gradients(op, sample),
            compute_second_order_gradients(op_info.naive, sample),
        )
    else:
        with pytest.raises(RuntimeError, match=r'use_backend\("torch"\)'):
            compute_second_order_gradients(op, sample)


def test_function_transforms(op_info, op, op_backend, sample):
    first = sample.inputs[0]

    def bind_other_inputs(function):
        return lambda x: sample.map(lambda t: x if t is first else t.to(x.dtype))(function)

    fused, naive = (
        bind_other_inputs(op),
        lambda x: bind_other_inputs(op_info.naive)(x.double()).float(),
    )
    assert_close(torch.func.jacrev(fused)(first), torch.func.jacrev(naive)(first))
    stack = torch.stack([first, 2 * first])
    assert_close(torch.vmap(fused)(stack), torch.stack([naive(x) for x in stack]))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(first.detach(), torch.randn_like(first))
        assert_close(*(forward_ad.unpack_dual(f(dual)).tangent for f in (fused, naive)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_keeps_float32_gradients(op, op_backend, sample, dtype):
    expected = run_forward_backward(op, sample)
    actual = run_forward_backward(torch.autocast(DEVICE.type, dtype)(op), sample)
    assert actual[0].dtype in (dtype, torch.float32)
    assert all(grad.dtype == torch.float32 for grad in actual[1:])
    for result, result_fp32 in zip(actual, expected, strict=True):
        assert (result - result_fp32).norm() <= 4 * torch.finfo(dtype).eps * result_fp32.norm()


def test_infinite_cotangent_gives_nonfinite_gradients(op, op_backend, sample):
    out = sample(op)
    grads = torch.autograd.grad(out, sample.inputs, torch.full_like(out, torch.inf))
    assert not any(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("asymmetric_loss", {"N": 3000, "reduction": "sum"}),
        ("set_loss", {"loss_index": 0}),
        ("set_loss", {"loss_index": 1}),
    ],
)
def test_cpu_backward_overwrites_no_tensor_that_is_still_needed(name, sizes, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)  # It rejects some in-place operators.
    sample = build_sample(name, torch.device("cpu"), torch.float32, **sizes).with_requires_grad()
    loss, logits = sample(getattr(ops, name)).sum(), sample.inputs[0]
    (retained,) = torch.autograd.grad(2 * loss, logits, retain_graph=True)
    expected = retained.clone()
    (batched,) = torch.autograd.grad(loss, logits, torch.tensor([2.0, 4.0]), is_grads_batched=True)
    (last,) = torch.autograd.grad(2 * sample(getattr(ops, name)).sum(), logits)
    assert_close([retained, last, *batched], [expected] * 3 + [2 * expected])
