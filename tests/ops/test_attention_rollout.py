"""Beyond the shared op suites: real depth and length, large scores, `lse`, memory, bad input."""

import pytest
import torch
from torch.testing import assert_close

from devtools import DEVICE, ON_GPU
from devtools.memory import measure_peak_bytes
from devtools.op_infos.attention_rollout import naive
from mlkernels.ops import attention_rollout
from mlkernels.ops._common.launch import clear_plan_cache
from mlkernels.ops.samples import compute_lse

with_and_without_lse = pytest.mark.parametrize("has_lse", [False, True], ids=["no lse", "lse"])


def make_layers(L, B, H, T, head_dim, gain=1.0):
    return [list(gain * torch.randn(L, B, H, T, head_dim, device=DEVICE)) for _ in range(2)]


def compute_expected_fp64(queries, keys, **options):
    return naive([q.double() for q in queries], [k.double() for k in keys], **options)


@pytest.fixture
def large_interpreter_blocks(backend, monkeypatch):
    """The interpreter's time is proportional to the number of blocks."""
    if backend == "triton" and not ON_GPU:
        from mlkernels.ops._attention_rollout import triton_impl

        config = triton_impl.KernelConfig(512, 512, 4, 1)
        monkeypatch.setattr(triton_impl, "_get_candidates", lambda k: (config,))
    yield
    clear_plan_cache()


def test_matches_the_full_matmul_at_the_papers_size(backend, large_interpreter_blocks):
    if backend == "cuda" and not ON_GPU:
        pytest.skip("too slow on emulated threads")
    queries, keys = make_layers(11, 1, 1, 1370, 64, gain=1.5)
    actual, expected = attention_rollout(queries, keys), torch.eye(1370, device=DEVICE)[:1].double()
    for q, k in zip(reversed(queries), reversed(keys), strict=True):
        expected = expected @ (q.double() @ k.double().mT / 8).softmax(-1)
    assert_close(actual.double(), expected[:, :, 0], rtol=2e-5, atol=0)


@with_and_without_lse
@pytest.mark.parametrize("residual", [0.0, 0.5])
def test_scores_that_overflow_exp(backend, residual, has_lse):
    """Scores reach 1,000, where float32 has a resolution of 6e-5."""
    queries, keys = make_layers(4, 1, 2, 70, 16, gain=15)
    assert (queries[0] @ keys[0].mT / 4).max() > 800
    lse = compute_lse(queries, keys) if has_lse else None
    actual = attention_rollout(queries, keys, lse=lse, residual=residual)
    expected = compute_expected_fp64(queries, keys, residual=residual)
    assert_close(actual.double(), expected, rtol=0, atol=2e-4)


@with_and_without_lse
@pytest.mark.parametrize("offset", [-120, -35, 35, 120])
def test_constant_added_to_every_score(backend, offset, has_lse):
    queries, keys = make_layers(2, 1, 2, 20, 8)
    for q, k in zip(queries, keys, strict=True):
        q[..., 0], k[..., 0] = offset, 1
    expected = compute_expected_fp64(queries, keys, scale=1.0)
    lse = [(q @ k.mT).logsumexp(3) for q, k in zip(queries, keys, strict=True)] if has_lse else None
    actual = attention_rollout(queries, keys, lse=lse, scale=1.0)
    assert_close(actual.double(), expected, rtol=1e-4, atol=0)


def test_lse_may_be_padded_transposed_or_none(backend):
    queries, keys = make_layers(3, 2, 3, 37, 16)
    first, _, last = compute_lse(queries, keys)
    padded = torch.cat([first, first * torch.nan], 2)[:, :, :37]
    actual = attention_rollout(queries, keys, lse=[padded, None, last.mT.contiguous().mT])
    assert_close(actual.double(), compute_expected_fp64(queries, keys), rtol=1e-5, atol=0)


def test_lse_replaces_the_first_pass(backend):
    queries, keys = make_layers(2, 1, 2, 9, 16)
    lse = [tensor + 1 for tensor in compute_lse(queries, keys)]
    actual = attention_rollout(queries, keys, lse=lse)
    assert_close(actual * torch.e**2, attention_rollout(queries, keys))


@with_and_without_lse
@pytest.mark.parametrize("use_onednn", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_tiled_reference_separates_samples_and_heads(dtype, use_onednn, has_lse, request):
    if use_onednn:
        request.getfixturevalue("prefer_onednn")
    queries, keys = ([x.cpu().to(dtype) for x in xs] for xs in make_layers(2, 5, 1, 530, 9))
    accumulator_dtype = torch.promote_types(dtype, torch.float32)
    lse = [x.to(accumulator_dtype) for x in compute_lse(queries, keys)] if has_lse else None
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        actual = attention_rollout(queries, keys, lse=lse)
    assert actual.dtype == accumulator_dtype
    assert_close(actual.double(), compute_expected_fp64(queries, keys), rtol=1e-5, atol=0)


def test_exported_reference_is_tiled():
    class Rollout(torch.nn.Module):
        def forward(self, queries, keys):
            return attention_rollout(queries, keys)

    inputs = tuple(make_layers(2, 2, 1, 600, 8))
    program = torch.export.export(Rollout(), inputs)
    actual = program.module()(*inputs).double()
    assert_close(actual, compute_expected_fp64(*inputs), rtol=1e-5, atol=0)
    values = [node.meta.get("val") for node in program.graph.nodes]
    assert max(x.numel() for x in values if torch.is_tensor(x)) < 600 * 600


def test_memory_is_linear_in_tokens():
    def measure(token_count):
        queries, keys = make_layers(2, 1, 1, token_count, 64)
        return measure_peak_bytes(lambda: attention_rollout(queries, keys), DEVICE)

    matrix_bytes = 4 * 10_000**2
    assert measure(10_000) < min(5 * measure(2_500), matrix_bytes / 8)  # Quadratic is 16 times.


def test_has_no_gradient():
    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    assert not attention_rollout([x], [x], lse=compute_lse([x], [x])).requires_grad


X = torch.zeros(1, 2, 5, 4)


@pytest.mark.parametrize(
    ("queries", "keys", "options", "error", "message"),
    [
        ([], [], {}, ValueError, "at least one"),
        ([X, X], [X], {}, ValueError, "got 2 and 1"),
        (X, X, {}, TypeError, "takes lists"),
        ([X, X[:, :, :4]], [X, X], {}, ValueError, r"queries\[1\] must be .* T = 5"),
        ([X[:, :, :0]], [X[:, :, :0]], {}, ValueError, "at least 1"),
        ([X], [X.half()], {}, TypeError, r"keys\[0\] is torch.float16"),
        ([X], [X], {"row": 5}, IndexError, "row 5 is out of range for 5 tokens"),
        ([X], [X], {"row": -6}, IndexError, "row -6"),
        ([X], [X], {"heads": "max"}, ValueError, "'max'"),
        ([X], [X], {"residual": 1.5}, ValueError, "residual must be from 0 to 1"),
        ([X], [X], {"lse": X[..., 0]}, TypeError, "lse must be a list"),
        ([X], [X], {"lse": [None, None]}, ValueError, "2 entries for 1 layers"),
        ([X], [X], {"lse": [X[:, :, 0]]}, ValueError, r"lse\[0\] must be .* T = 5"),
        ([X], [X], {"lse": [X[..., 0].half()]}, TypeError, r"lse\[0\] must be torch.float32"),
    ],
)
def test_bad_input_raises(queries, keys, options, error, message):
    with pytest.raises(error, match=message):
        attention_rollout(queries, keys, **options)
