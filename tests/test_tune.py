"""`mlkernels tune`: its search with an injected timer, its workloads and its command line."""

from argparse import ArgumentParser
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from devtools import DEVICE, ON_GPU
from mlkernels import ops
from mlkernels.backends import selection, tuning
from mlkernels.backends.tuning_table import TuningTable
from mlkernels.cli import tune
from mlkernels.cli.tune.precompile import precompile
from mlkernels.cli.tune.search import Tuner
from mlkernels.cli.tune.timing import Timing
from mlkernels.cli.tune.workloads import WORKLOADS, Workload
from mlkernels.ops.samples import SAMPLE_BUILDERS, SampleInput
from tests.harness import backend_context

TYPICAL_WORKLOADS = {workload.op: workload for workload in reversed(WORKLOADS)}
TINY_SIZES = {
    "add_layer_norm": (3, 1, 16),
    "asymmetric_loss": (2, 9),
    "attention_rollout": (1, 3, 1, 5, 16),
    "expert_aggregate": (2, 2, 5, 16),
    "expert_loss": (3, 2, 5),
    "group_linear": (2, 2, 5, 16),
    "linear_assignment": (1, 3, 5),
    "matching_cost": (1, 2, 5, 4, 2),
    "query_attention": (1, 3, 5, 1, 16),
    "relu_dropout": (2, 9),
    "set_loss": (1, 2, 5, 4, 2),
}


class Config(NamedTuple):
    block: int


def run_command(*argv):
    parser = ArgumentParser()
    tune.add_arguments(parser)
    return tune.run(parser.parse_args(argv))


def shrink_workload(workload):
    """Return `workload` with sizes that the interpreter runs quickly."""
    return replace(workload, sizes=TINY_SIZES[workload.op])


@pytest.fixture
def fake_op(monkeypatch):
    """An op whose result and timing depend on the implementation that runs: a block or "torch"."""
    op = SimpleNamespace(timings={}, factors={}, last=None)
    monkeypatch.setitem(selection.OP_REGISTRY, "fake", selection.OpSpec(("triton",)))

    def run_op(x):
        request = selection.get_requested_backend()
        op.last = selection.select_backend("fake", request, x.device, x.dtype, None, (len(x),))
        if op.last == "triton":
            candidates = [Config(16), Config(32), Config(64)]
            op.last = tuning.select_config("kernel", x, (len(x),), candidates).block
        return x * op.factors.get(op.last, 1)

    monkeypatch.setattr(ops, "fake", run_op, raising=False)
    monkeypatch.setitem(SAMPLE_BUILDERS, "fake", lambda random, size: SampleInput((random(size),)))

    def measure(call):
        call()
        timing = op.timings.get(op.last, (1, 100))
        return timing and Timing(*timing)

    op.tuner = Tuner(DEVICE, measure)
    op.tune = lambda size=8: op.tuner.tune(Workload("fake", (size,)), torch.float32)
    return op


@pytest.mark.parametrize(
    ("timings", "block", "ranking"),
    [
        ({32: (1, 50), 64: (1, 60)}, 32, ["triton", "torch"]),
        ({32: (1, 99), "torch": (1, 95)}, 16, ["triton", "torch"]),  # Within the noise.
        ({64: (1, 80), "torch": (1, 60)}, 64, ["torch", "triton"]),
        ({"torch": (200, 10)}, 16, ["triton", "torch"]),  # Host time counts too.
        ({"torch": None}, 16, ["triton"]),  # It synchronizes.
        ({16: None, 32: None, 64: None}, 16, []),  # There is nothing to compare with.
    ],
)
def test_fastest_candidate_and_backend_are_selected(fake_op, timings, block, ranking):
    fake_op.timings = timings
    fake_op.tune()
    (config,), (entry,) = fake_op.tuner.get_configs(), fake_op.tuner.backends
    assert (config.sizes, config.config) == ((8,), {"block": block})
    assert (entry.sizes, entry.ranking, fake_op.tuner.failures) == ((8,), ranking, [])


@pytest.mark.parametrize("factor", [1.01, float("nan"), None])
def test_wrong_candidate_is_selected_at_no_size(fake_op, factor):
    fake_op.timings = {32: (1, 10), 64: (1, 50)}
    fake_op.tune(8)
    fake_op.factors = {32: factor}
    fake_op.tune(9)
    assert [(e.sizes, e.config) for e in fake_op.tuner.get_configs()] == [((9,), {"block": 64})]
    assert len(fake_op.tuner.failures) == 1


def test_wrong_default_rejects_the_backend(fake_op):
    fake_op.factors = {16: 2}
    fake_op.tune()
    (entry,) = fake_op.tuner.backends
    assert entry.ranking == ["torch"]
    assert "relative error" in entry.errors["triton"]


@pytest.mark.parametrize("op", TYPICAL_WORKLOADS)
def test_every_candidate_of_each_op_is_accepted(op):
    workload = shrink_workload(TYPICAL_WORKLOADS[op])
    tuner = Tuner(DEVICE, lambda call: Timing(1e-6, 1e-6), use_cuda=False)
    with backend_context("triton"):
        tuner.tune(workload, torch.float32 if workload.is_float32_only else torch.float16)
    assert not tuner.failures
    assert [entry.ranking for entry in tuner.backends] == [["triton", "torch"]]


@pytest.mark.skipif(ON_GPU, reason="test_command_writes_a_table compiles on a GPU")
def test_precompile_runs_every_candidate_in_a_worker(monkeypatch):
    updates = []
    monkeypatch.setattr("tqdm.std.tqdm.update", lambda bar: updates.append(bar.total))
    job = shrink_workload(TYPICAL_WORKLOADS["add_layer_norm"]), torch.float32
    precompile(Tuner(DEVICE, print), [job], worker_count=1)
    assert len(updates) == updates[-1] > 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workers", "0"], "--workers must be at least 1, got 0"),
        (["--output", "."], "is a directory"),
        (["--device", "999"], "--device must be" if ON_GPU else "needs a GPU"),
    ],
)
def test_bad_arguments_error_message(capsys, arguments, message):
    assert run_command(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_command_writes_a_table(monkeypatch, tmp_path):
    monkeypatch.setattr(tune, "WORKLOADS", [shrink_workload(TYPICAL_WORKLOADS["add_layer_norm"])])
    assert run_command("--output", str(tmp_path / "table.json"), "--workers", "1") == 0
    table = TuningTable.load(tmp_path / "table.json")
    assert table.gpu == torch.cuda.get_device_name(0)
    assert [entry.precision for entry in table.backends] == ["half", "float32"]
    assert all(entry.microseconds["triton"] > 0 for entry in table.backends)
