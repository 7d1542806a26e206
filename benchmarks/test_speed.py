"""Runs each benchmark case in turn. A case fails if a provider raises or its output differs."""

import torch

from benchmarks.cases import get_cases
from benchmarks.costs import count_costs
from benchmarks.harness.case import Setup, is_compiled
from benchmarks.harness.recording import record_samples
from benchmarks.harness.runner import BenchmarkRunner


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        option = metafunc.config.getoption
        suite = "gpu" if option("--device").type == "cuda" else "cpu"
        cases = get_cases("smoke" if option("--smoke") else suite)
        cases = [case for case in cases if option("--long") or not case.is_long]
        metafunc.parametrize("case", cases, ids=lambda case: case.name)


def test_case(case, results, benchmark, timer, pytestconfig):
    def is_selected(provider):
        is_default = timer.device.type == "cuda" and provider in case.slow_providers
        return is_default or pytestconfig.getoption("--compiled") or not is_compiled(provider)

    torch.compiler.reset()
    compile_backend = "eager" if pytestconfig.getoption("--smoke") else "inductor"
    setup = Setup.for_device(timer.device, is_selected=is_selected, compile_backend=compile_backend)
    runner = BenchmarkRunner(case, setup)
    runner.prepare()
    if benchmark.enabled:  # With --benchmark-disable, the outputs are only compared.
        results.add(runner.measure(timer))
    for name, samples in runner.samples.items():
        if not (measurement := runner.measurements[name]).error:
            extra_info = {"speedup": measurement.speedup, "peak_bytes": measurement.peak_bytes}
            record_samples(benchmark, case.name, name, samples, extra_info)
    errors = [f"{name}: {m.error}" for name, m in runner.measurements.items() if m.error]
    assert not errors, "\n".join(errors)


def test_costs(results):
    results.costs = count_costs()
    assert all(cost.launch_count > 0 and cost.flops > 0 for cost in results.costs)
