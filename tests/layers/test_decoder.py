"""The fused decoder against the same module on the composed ops, and against float64."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from devtools import DEVICE
from devtools.compiler import compile_only
from devtools.kernel_costs import MAX_WARPS_PER_SM, assert_vectorized_as_reported, run_decoder_step
from devtools.launch_counter import record_launches
from devtools.workloads import WORKLOADS
from mlkernels import FusedMLDecoder, use_backend
from mlkernels.backends import device, tuning
from mlkernels.layers import decoder as decoder_module
from mlkernels.layers.decoder import QueryDecoder
from mlkernels.ops._add_layer_norm import op as add_layer_norm
from mlkernels.ops._query_attention import op as query_attention
from mlkernels.ops._relu_dropout import op as relu_dropout
from mlkernels.ops.unchecked import fused_decoder
from tests.harness import backend_context


def build_inputs(batch_size=3, dropout=0.0, query_count=5):
    decoder = QueryDecoder(10, 24, 2, 20, dropout, device=DEVICE)
    for parameter in decoder.parameters():
        nn.init.normal_(parameter, std=0.3)
    queries = torch.randn(query_count, 24, device=DEVICE)
    return decoder, queries, torch.randn(batch_size, 10, 2, 3, device=DEVICE)


def run_step(decoder, queries, x, mask=None, function=None):
    """Return the output, then the gradients of the inputs and the trainable parameters."""
    inputs = [t.detach().requires_grad_() for t in (queries, x)]
    out = (function or decoder)(*inputs, mask)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    parameters = [p for p in decoder.parameters() if p.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *parameters], cotangent)]


def run_step_in_float64(decoder, queries, x, mask=None):
    with use_backend("torch"):
        return run_step(copy.deepcopy(decoder).double(), queries.double(), x.double(), mask)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("is_masked", [False, True])
def test_fused_step_matches_float64(batch_size, is_masked):
    decoder, queries, x = build_inputs(batch_size)
    mask = (torch.arange(6, device=DEVICE) < 4).expand(batch_size, 6) if is_masked else None
    expected = run_step_in_float64(decoder, queries, x, mask)
    if is_masked:
        x.flatten(2)[:, :, 4:] = torch.nan
    with backend_context("triton"):
        assert "PostNormBlock" in decoder(queries, x, mask).grad_fn.name()
        actual = run_step(decoder, queries, x, mask)
    assert_close(actual, [t.float() for t in expected], rtol=1e-4, atol=2e-5)


def test_fused_step_with_dropout_matches_the_composed_ops(monkeypatch):
    decoder, queries, x = build_inputs(dropout=0.3)
    seeds = torch.randint(2**31 - 1, (5, 4), dtype=torch.int32, device=DEVICE)
    monkeypatch.setattr(decoder_module, "generate_seeds", lambda *_: seeds)
    remaining_seeds = iter(seeds.unbind())
    for op in (add_layer_norm, query_attention, relu_dropout):
        monkeypatch.setattr(op, "generate_seed", lambda p, _: next(remaining_seeds) if p else None)
    with backend_context("triton"):
        actual = run_step(decoder, queries, x)
        monkeypatch.setattr(fused_decoder, "can_fuse", lambda *_: False)
        expected = run_step(decoder, queries, x)
    assert next(remaining_seeds, None) is None
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def test_fused_step_under_autocast_is_as_accurate_as_torch():
    decoder, queries, x = build_inputs()
    expected = run_step_in_float64(decoder, queries, x)
    forward = torch.autocast(DEVICE.type, torch.float16)(decoder)
    with backend_context("triton"):
        actual = run_step(decoder, queries, x, function=forward)
    with use_backend("torch"):
        baseline = run_step(decoder, queries, x, function=forward)
    for result, baseline_result, exact in zip(actual, baseline, expected, strict=True):
        assert result.dtype == baseline_result.dtype
        assert (result - exact).norm() <= 2 * (baseline_result - exact).norm()


@pytest.mark.parametrize("query_count", [70, 130])
def test_fused_attention_backward_matches_the_separate_kernels(query_count, monkeypatch):
    """With 4 SMs the fused kernel is the default. It also sums the gradient of kv_proj's bias."""
    if device.get_device_properties(DEVICE).capability != 90:
        pytest.skip("the fused backward needs sm_90")
    properties = replace(device.H100, sm_count=4)
    monkeypatch.setattr(device, "_query_device_properties", lambda _: properties)
    decoder = QueryDecoder(10, 32, 2, 20, 0.3, device=DEVICE, dtype=torch.float16)
    inputs = [torch.randn(s, device=DEVICE).half() for s in ((query_count, 32), (3, 10, 2, 3))]
    with backend_context("triton"):
        torch.manual_seed(1)
        with tuning.record_lookups() as lookups:
            actual = run_step(decoder, *inputs)
        (kernel,) = (kernel for kernel in lookups.kernels if "attention_bwd" in kernel.name)
        torch.manual_seed(1)
        with tuning.force_candidates({kernel: 1}):
            expected = run_step(decoder, *inputs)
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert_close(
            actual_result, expected_result, rtol=0, atol=2e-3 * expected_result.abs().max().item()
        )


@pytest.mark.parametrize("allow_fp16_accumulation", [False, True])
def test_weight_gradients_with_float16_accumulation(allow_fp16_accumulation, request):
    """With that setting, cuBLAS raises for float16 operands with `out_dtype=torch.float32`."""
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))
    matmul.allow_fp16_accumulation = allow_fp16_accumulation
    head = FusedMLDecoder(8, 4, embed_dim=32, num_heads=2, device="meta")
    x = torch.empty(2, 8, 2, 2, device="meta", dtype=torch.float16)
    records = record_launches(lambda: head(x).sum().backward(), torch.float16)
    assert ("aten::mm.dtype" in {record.name for record in records}) != allow_fp16_accumulation


def test_float32_forward_with_backward_inside_autocast():
    decoder, queries, x = build_inputs()
    expected = run_step_in_float64(decoder, queries, x)
    forward = torch.autocast(DEVICE.type, enabled=False)(decoder)
    with backend_context("triton"), torch.autocast(DEVICE.type, torch.float16):
        actual = run_step(decoder, queries, x, function=forward)
    assert_close(actual, [t.float() for t in expected], rtol=1e-4, atol=2e-5)


def test_frozen_weights():
    decoder, queries, x = build_inputs()
    for name, parameter in decoder.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    expected = run_step_in_float64(decoder, queries, x)
    with backend_context("triton"):
        actual = run_step(decoder, queries, x)
    assert_close(actual, [t.float() for t in expected], rtol=1e-4, atol=2e-5)


def test_backward_twice_with_a_retained_graph():
    decoder, queries, x = build_inputs(dropout=0.3)
    parameters = list(decoder.parameters())
    with backend_context("triton"):
        loss = decoder(queries, x).square().sum()
        first = torch.autograd.grad(loss, parameters, retain_graph=True)
        assert_close(torch.autograd.grad(loss, parameters), first, rtol=0, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_fused_inference_matches_torch_and_propagates_nan(memory_format):
    decoder, queries, x = build_inputs()
    x[1, 0, 0, 0] = torch.nan
    with use_backend("torch"):
        expected, prepared = decoder.eval()(queries, x), decoder.prepare(queries)
    with backend_context("triton"):
        actual = decoder.infer(*prepared, x.contiguous(memory_format=memory_format))
    assert actual[1].isnan().all()
    assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=2e-5)


def test_inference_plan_follows_weights_hooks_and_autocast():
    head = FusedMLDecoder(10, 7, num_groups=3, embed_dim=24, num_heads=2, ffn_dim=20, device=DEVICE)
    module, x = head.for_inference(), torch.randn(2, 10, 2, 3, device=DEVICE)
    block = module.decoder.block

    def assert_matches_torch(tolerance=2e-5):
        with use_backend("torch"):
            expected = module(x)
        with backend_context("triton"):
            assert_close(module(x), expected, rtol=tolerance, atol=tolerance)

    assert_matches_torch()
    with torch.autocast(DEVICE.type, torch.float16):
        assert_matches_torch(1e-2)
    block.linear1.weight.data = torch.randn(24, 20, device=DEVICE).t()
    module.bias.data += 1
    block.ffn_norm.eps = 1.0
    assert_matches_torch()
    block.register_forward_hook(lambda module, args, out: -out)
    assert_matches_torch()


@pytest.mark.parametrize("name", ["embed", "query_norm", "block.linear1", "block.ffn_norm"])
def test_hooks_on_inner_layers_take_effect(name):
    decoder, queries, x = build_inputs()
    with use_backend("torch"):
        unhooked = decoder(queries, x)
    decoder.get_submodule(name).register_forward_hook(lambda module, args, out: 2 * out)
    with backend_context("triton"):
        assert (decoder(queries, x) - unhooked).abs().max() > 1e-2


def test_layer_of_another_size_raises_before_any_kernel_reads_it():
    decoder, queries, x = build_inputs()
    decoder.block.ffn_norm = nn.LayerNorm(16, device=DEVICE)
    with backend_context("triton"), pytest.raises(ValueError, match=r"\[16\], expected \[24\]"):
        decoder(queries, x)


def test_checkpointing_gives_the_same_gradients(backend):
    decoder, queries, x = build_inputs(batch_size=2, query_count=3)

    def decode(*inputs):
        return decoder.decode_with_checkpointing(*inputs, lambda h, query_slice: h)

    expected = run_step_in_float64(decoder, queries, x)
    actual = run_step(decoder, queries, x, function=decode)
    assert_close(actual, [t.float() for t in expected], rtol=1e-4, atol=2e-5)


def build_openimages_head(dtype):
    head = WORKLOADS["openimages"].build_head(device="meta", dtype=dtype)
    return head, torch.empty(64, 2048, 7, 7, device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("autocast_dtype", "max_launches", "max_megabytes"),
    [(None, 40, 780), (torch.bfloat16, 43, 780 + 90)],
)
def test_launches_and_bytes_of_a_training_step(autocast_dtype, max_launches, max_megabytes):
    """Autocast adds 42 MB of casts, and 45 MB for float32 weights in `group_linear`."""
    head, x = build_openimages_head(torch.float32 if autocast_dtype else torch.bfloat16)
    leaves = [x.requires_grad_(), *head.parameters()]

    def step():
        logits = head(x)
        torch.autograd.grad(logits, leaves, torch.ones_like(logits))

    records = record_launches(step, autocast_dtype)
    assert len(records) <= max_launches
    assert sum(r.bytes for r in records if not r.is_matmul) <= max_megabytes * 1e6


@pytest.mark.parametrize(
    ("memory_format", "launch_count"), [(torch.channels_last, 10), (torch.contiguous_format, 11)]
)
def test_launches_of_inference(memory_format, launch_count):
    head, x = build_openimages_head(torch.bfloat16)
    module, x = head.for_inference(), x.contiguous(memory_format=memory_format)
    assert len(record_launches(lambda: module(x))) == launch_count


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
def test_fused_launches_compile_without_spills(arch):
    with compile_only(arch) as launches:
        run_decoder_step("openimages")
    if arch in MAX_WARPS_PER_SM:
        assert_vectorized_as_reported("ML-Decoder openimages", arch, launches)
    head, x = build_openimages_head(torch.bfloat16)
    with compile_only(arch) as inference_launches:
        head.for_inference()(x)
    assert any(launch.kernel == "transpose_kernel" for launch in launches)
    assert [launch for launch in launches + inference_launches if launch.spill_bytes] == []
