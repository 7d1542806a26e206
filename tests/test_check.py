"""`mlkernels check` passes on correct kernels, and fails on each injected fault."""

from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch

from devtools import DEVICE, ON_GPU
from mlkernels import ops
from mlkernels.backends import selection
from mlkernels.cli import check
from mlkernels.cli._accuracy import TOLERANCES
from mlkernels.cli.check import heads, models
from mlkernels.layers.frozen_linear import FrozenLinear
from mlkernels.ops._common import launch, steps
from mlkernels.ops._common.plan import build_plan
from tests.harness import backend_context


@pytest.fixture(autouse=True)
def use_tiny_models(monkeypatch):
    monkeypatch.setattr(models, "CPU_SIZES", models.Sizes(2, 8, 2, 3, 16, 1, 16))


def run_cell(row, dtype=torch.float32):
    """Return the outcome of the report's `row` in `dtype`, on Triton."""
    cell = next(c for c in check.list_checks(DEVICE) if c.row.split() == row.split())
    tolerance = cell.tolerance * TOLERANCES[dtype] / TOLERANCES[cell.dtype]
    with backend_context("triton"):
        return check.run_check(DEVICE, cell._replace(dtype=dtype, tolerance=tolerance))


def test_command_passes(capsys):
    with backend_context("triton" if ON_GPU else "torch"), pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:  # As for a user without a GPU.
            patch.setattr(selection, "get_unsupported_reason", lambda *_: "no GPU")
        status = check.run(Namespace(workers=None))
    report = capsys.readouterr().out
    assert status == 0, report
    assert all(f"{name:<25}  float32" in report for name in models.MODEL_BUILDERS)
    assert all(f"{op:<18} torch   float32" in report for op in selection.OP_REGISTRY)


@pytest.mark.parametrize("op", selection.OP_REGISTRY)
def test_triton_kernel_passes(op):
    outcome = run_cell(f"{op} triton")
    assert outcome.startswith("float32")
    assert "FAILED" not in outcome


@pytest.mark.parametrize(
    ("row", "dtype"), [("FusedMLDecoder, dropout", torch.float32), ("CTranHead", torch.bfloat16)]
)
def test_step_on_triton_passes(row, dtype):
    outcome = run_cell(row, dtype)
    assert outcome.startswith(str(dtype).removeprefix("torch."))
    assert "FAILED" not in outcome


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_wrong_op_gradient_fails_the_command(monkeypatch, capsys, factor):
    def run_with_wrong_gradient(x, p):
        x = x * 1
        if selection.get_requested_backend() == "triton":
            x.register_hook(lambda grad: grad * factor)
        return x * 2

    checks = [c for c in check.list_checks(DEVICE) if c.row.startswith("relu_dropout")]
    monkeypatch.setattr(check, "list_checks", lambda device: checks)
    monkeypatch.setattr(selection, "get_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(ops, "relu_dropout", run_with_wrong_gradient)
    assert check.run(Namespace(workers=1)) == 1
    assert "\n3 FAILED" in capsys.readouterr().out


def test_missing_term_of_the_fused_backward_fails(monkeypatch):
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(torch.Tensor, "addmm_", lambda *_: None)
    assert "FAILED (limit" in run_cell("FusedMLDecoder")


def test_cached_plan_with_a_stale_input_fails(monkeypatch):
    def build_stale_plan(*args):
        plan, first_inputs = build_plan(*args), []

        def run_with_first_input(tensors, pointers):
            first_inputs.append(tensors[0])
            return plan([first_inputs[0], *tensors[1:]], pointers)

        return run_with_first_input

    assert "FAILED" not in run_cell("ACEHead")
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(launch, "build_plan", build_stale_plan)
    assert "FAILED (limit" in run_cell("ACEHead")


def test_other_dropout_mask_in_backward_fails(monkeypatch):
    from mlkernels.ops._query_attention import triton_impl

    def plan_with_other_mask(*args):
        for index, arg in enumerate(args):
            if getattr(arg, "dtype", None) == torch.int32:
                seed = arg.new_workspace(*arg.shape, dtype=torch.int32)
                yield steps.TorchCall(seed, torch.bitwise_not, arg)
                return (yield from backward(*args[:index], seed, *args[index + 1 :]))

    backward = triton_impl.backward
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(triton_impl, "backward", plan_with_other_mask)
    assert "times a finite difference" in run_cell("FusedMLDecoder, dropout")


@pytest.mark.parametrize("is_stale", [False, True])
def test_graph_replay_that_keeps_old_results_fails(monkeypatch, is_stale):
    def capture_graph(call):
        call()
        return SimpleNamespace(replay=(lambda: None) if is_stale else call)

    monkeypatch.setattr(heads, "capture_graph", capture_graph)
    monkeypatch.setattr(heads, "synchronizes", lambda call: False)
    monkeypatch.setattr(heads.Step, "run_every_way", heads.Step.run_in_graph)
    error = heads.measure_step_error("YOLOS", DEVICE, torch.float32)
    assert (error > heads.get_tolerance(DEVICE, torch.float32)) == is_stale


def test_layer_that_zeroes_nan_fails(monkeypatch):
    forward = FrozenLinear.forward
    monkeypatch.setattr(FrozenLinear, "forward", lambda *args: forward(*args).nan_to_num())
    with backend_context("torch"):
        assert heads.measure_nan_propagation(DEVICE, torch.float32) == float("inf")


def test_tf32_rounding_passes_only_where_tf32_is_enabled(monkeypatch, request):
    def truncate(x):
        truncated = (x.detach().view(torch.int32) & -(2**13)).view(torch.float32)
        return x + (truncated - x.detach())

    def attend_in_tf32(*tensors, **options):
        is_reference = tensors[0].dtype == torch.float64
        return attend(*(tensors if is_reference else map(truncate, tensors)), **options)

    attend = ops.query_attention
    monkeypatch.setattr(ops, "query_attention", attend_in_tf32)
    assert "FAILED" in run_cell("query_attention torch")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert "FAILED" not in run_cell("query_attention torch")
