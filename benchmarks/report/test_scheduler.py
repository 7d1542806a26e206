"""The GPU runner's handling of slow compilations and of workers that fail."""

import itertools
import time
from argparse import Namespace
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from benchmarks import gpu
from benchmarks.harness import runner
from benchmarks.harness.case import Benchmark, Case, Setup
from benchmarks.harness.results import Results
from benchmarks.harness.workers import Task, TaskServer, WorkerError
from mlkernels.utils.timing import Timer

CPU = torch.device("cpu")


def build_benchmark(setup, compiled=lambda: torch.ones(1)):
    eager = dict.fromkeys(("mlkernels", "timm"), lambda: torch.ones(1))
    return Benchmark(eager | {"timm compiled": compiled})


def test_compilation_stops_at_the_deadline():
    case = Case("work", "a", lambda setup: build_benchmark(setup, lambda: time.sleep(60)))
    case = replace(case, slow_providers={"timm compiled": 1})
    server = TaskServer([Task(case), Task(case, "timm compiled")], Setup.for_device(CPU), None)
    assert server.prepare(0, deadline=time.time() + 60)
    assert not server.prepare(1, deadline=time.time() + 0.05)
    assert list(server.runners) == [0]


def run_scheduler(monkeypatch, tmp_path, on_measure):
    """Run cases "a" and "b" in this process. `on_measure(worker, label)` can inject a failure."""
    cases = [Case("work", label, build_benchmark, {"timm compiled": 1}) for label in "ab"]
    tasks = [Task(case, provider) for case in cases for provider in (None, "timm compiled")]

    class InProcessWorker:
        is_alive = True

        def __init__(self, *arguments):
            self.server = TaskServer(tasks, Setup.for_device(CPU), Timer(CPU, slow_call_seconds=0))

        def request(self, timeout, method, index, *args):
            if method == "measure":
                on_measure(self, tasks[index].case.label)
            return getattr(self.server, method)(index, *args)

        def stop(self):
            self.is_alive = False

    monkeypatch.setattr(gpu, "Worker", InProcessWorker)
    monkeypatch.setattr(gpu, "get_tasks", lambda _: tasks)
    path = tmp_path / "results.json"
    arguments = Namespace(workers=1, compile_timeout=60, timeout=60, smoke=True, output=path)
    gpu.Scheduler(arguments, Results({})).run()
    return Results.load(path)


@pytest.mark.parametrize("crashed_label", [None, "a"])
def test_other_cases_survive_a_crashed_worker(monkeypatch, tmp_path, crashed_label):
    def inject_crash(worker, label):
        if label == crashed_label:
            worker.stop()
            raise WorkerError("the worker stopped")

    results = run_scheduler(monkeypatch, tmp_path, inject_crash)
    assert len(results.get_errors()) == bool(crashed_label)
    assert results.find("work", "b").get("timm", "speedup") > 0
    compiled = results.find("work", "b").measurements["timm compiled"]
    assert bool(compiled.speedup) != bool(compiled.skip_reason) == bool(crashed_label)


@pytest.mark.parametrize(
    "message",
    [
        "torch.OutOfMemoryError: CUDA out of memory",
        "RuntimeError: Triton Error [CUDA]: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_case_that_runs_out_of_memory_is_retried_alone(monkeypatch, tmp_path, message):
    def inject_allocation_failure(worker, label):
        if label == "a" and worker.server.runners:
            raise WorkerError(message)

    results = run_scheduler(monkeypatch, tmp_path, inject_allocation_failure)
    assert not results.get_errors()
    assert all(results.find("work", "a").get(n, "speedup") for n in ("timm", "timm compiled"))


@pytest.mark.parametrize("is_context_lost", [False, True])
def test_graph_time_survives_the_failed_capture_of_a_baseline(monkeypatch, is_context_lost):
    case = Case("work", "a", build_benchmark)
    benchmark_runner = runner.BenchmarkRunner(case, Setup.for_device(CPU))
    graph = Mock()

    def capture_graph(call):
        if call is benchmark_runner.calls["timm compiled"]:
            graph.replay.side_effect = RuntimeError if is_context_lost else None
            raise RuntimeError("operation not permitted when stream is capturing")
        return graph

    monkeypatch.setattr(runner, "capture_graph", capture_graph)
    monkeypatch.setattr(runner, "synchronizes", lambda call: False)
    benchmark_runner.setup = Setup(torch.device("cuda"), torch.float32)
    monkeypatch.setattr(runner, "measure_peak_bytes", lambda call, device: 0)
    timer = Timer(CPU, clock=partial(next, itertools.count(step=1e-3)))
    measurements = benchmark_runner.measure(timer).measurements
    assert measurements["mlkernels"].graph_seconds > 0
    assert bool(measurements["timm"].graph_speedup) != is_context_lost
    assert "not permitted" in measurements["timm compiled"].graph_error
