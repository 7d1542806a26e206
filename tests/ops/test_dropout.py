"""Dropout inside the ops: its statistics, its seeding, and one mask for forward and backward."""

from dataclasses import replace

import pytest
import torch
from scipy.stats import chi2
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from triton.runtime import interpreter

from devtools import DEVICE, ON_GPU
from devtools.op_infos import OP_INFOS
from devtools.sample_inputs import make_tensor_factory, run_forward_backward
from mlkernels import ops
from tests.harness import backend_context

P = 0.25


def extract_relu_mask(shape, p=P):
    return ops.relu_dropout(torch.ones(shape, device=DEVICE), p)


def extract_layer_norm_mask(shape):
    ones = torch.ones(shape, device=DEVICE)
    out = ops.add_layer_norm(ones, 0 * ones, ones[0, 0], 0 * ones[0, 0], dropout_p=P)
    return (out > 0) / (1 - P)


def extract_attention_mask(B, G, S, H, d):
    """[B, G, S, H]. With equal scores and one-hot values, the output is the mask."""
    v = torch.eye(S, d, device=DEVICE)[None, :, None].expand(B, S, H, d)
    out = ops.query_attention(torch.zeros(G, H, d, device=DEVICE), v, v, dropout_p=P)
    return S * out[..., :S].transpose(2, 3)


SIZES = {"B": 2, "G": 20, "S": 20, "H": 2, "d": 24}
MASKS = {
    "relu_dropout": ({"B": 40, "D": 80}, lambda: extract_relu_mask((40, 80))),
    "add_layer_norm": ({"B": 4, "G": 10, "D": 80}, lambda: extract_layer_norm_mask((4, 10, 80))),
    "query_attention": (SIZES, lambda: extract_attention_mask(**SIZES)),
}
each_op = pytest.mark.parametrize("dropout_op", MASKS)


@each_op
def test_values_and_gradients_use_one_mask(dropout_op, backend):
    op_info, (sizes, generate_mask) = OP_INFOS[dropout_op], MASKS[dropout_op]
    call = op_info.make(make_tensor_factory(), p=P, **sizes)
    torch.manual_seed(1)
    factor = generate_mask()
    assert factor.max().item() == pytest.approx(1 / (1 - P))
    assert (factor == 0).float().mean().item() == pytest.approx(P, abs=0.03)
    torch.manual_seed(1)
    actual = run_forward_backward(getattr(ops, dropout_op), call.with_requires_grad())
    call.kwargs["factor"] = factor.double()
    expected_fp64 = run_forward_backward(op_info.naive, call.with_requires_grad(torch.float64))
    assert_close(actual, [t.float() for t in expected_fp64], rtol=1e-4, atol=1e-5)


@each_op
def test_each_call_and_each_sample_get_a_new_mask(dropout_op, backend):
    first, second = MASKS[dropout_op][1](), MASKS[dropout_op][1]()
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])


@each_op
def test_checkpointing_replays_the_mask(dropout_op, backend):
    op, call = getattr(ops, dropout_op), OP_INFOS[dropout_op].make(make_tensor_factory(), p=P)
    results = []
    for function in (op, lambda *a, **k: checkpoint(op, *a, **k, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(run_forward_backward(function, call.with_requires_grad()))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("p", [0.0005, 0.1, 0.5, 0.9])
def test_masks_are_unbiased_and_uncorrelated(p, backend):
    count = 2**16
    first, second = ((extract_relu_mask(count, p) == 0).double() for _ in range(2))
    assert abs(first.mean() - p) < 5 * (p * (1 - p) / count) ** 0.5
    if p >= 0.1:
        for other in (second, *(first.roll(lag) for lag in (1, 2, 4, 49, 768, 2048))):
            assert torch.corrcoef(torch.stack([first, other]))[0, 1].abs() < 5 / count**0.5


@pytest.mark.parametrize("p", [0.1, 0.3, 0.5])
def test_columns_that_share_a_hash_are_jointly_independent(p, backend):
    """A chi-squared test of the 256 patterns of eight adjacent columns, and of eight rows."""
    is_dropped = (extract_relu_mask((256, 1024), p) == 0).cpu()
    drop_counts = ((torch.arange(256)[:, None] >> torch.arange(8)) & 1).sum(1)
    for groups in (is_dropped.view(-1, 8), is_dropped.T.reshape(-1, 8)):
        actual = (groups.long() << torch.arange(8)).sum(1).bincount(minlength=256)
        expected = len(groups) * p ** drop_counts.double() * (1 - p) ** (8 - drop_counts)
        is_frequent = expected > 10
        statistic = ((actual - expected).square() / expected)[is_frequent].sum()
        assert statistic < chi2.isf(1e-5, is_frequent.sum().item())


@each_op
@pytest.mark.skipif(ON_GPU, reason="it sets an option of the interpreter")
def test_hash_wraps_around_under_triton_debug(dropout_op, monkeypatch):
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, debug=True))
    with backend_context("triton"):
        assert MASKS[dropout_op][1]().any()


def test_probability_one_drops_everything(backend):
    x = torch.ones(9, device=DEVICE, requires_grad=True)
    out = ops.relu_dropout(x, 1.0)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), x)[0].any()


@each_op
def test_probability_out_of_range_raises(dropout_op):
    with pytest.raises(ValueError, match=r"from 0 to 1, got 1\.5"):
        OP_INFOS[dropout_op].make(make_tensor_factory(), p=1.5)(getattr(ops, dropout_op))


def test_recomputed_attention_on_the_cpu_replays_its_mask():
    """Attention is linear in v, so v · grad_v is the output's sum only if the masks agree."""
    q, k, v = torch.randn(128, 8, 4), *torch.randn(2, 8, 128, 8, 4, dtype=torch.float64)
    out = ops.query_attention(q.double(), k, v.requires_grad_(), dropout_p=P).sum()
    assert_close((torch.autograd.grad(out, v)[0] * v).sum(), out)


def test_non_finite_gradient_does_not_pass_a_zero_output(backend):
    x = torch.full((9,), -1.0, device=DEVICE, requires_grad=True)
    (grad,) = torch.autograd.grad(ops.relu_dropout(x, P), x, torch.full_like(x, torch.inf))
    assert_close(grad, torch.zeros_like(x))
