"""Measurement of one case: outputs are compared first, and then the timed runs are interleaved."""

import traceback
from contextlib import contextmanager, nullcontext, suppress

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

from benchmarks.harness.case import MLKERNELS, is_compiled
from benchmarks.harness.results import CaseResult, Measurement
from devtools.memory import ResourceLimitExceeded, ResourceLimitMode, measure_peak_bytes
from mlkernels.backends.cuda_graph import capture_graph, synchronizes
from mlkernels.backends.device import is_out_of_memory

MAX_BASELINE_SECONDS, MAX_BASELINE_BYTES = 60, 10 * 2**30
_MAX_SECONDS_FOR_GRAPH = 0.05  # Host time does not matter to a slower call.


class BenchmarkRunner:
    """Builds `case` for `setup`, and measures the providers that `setup` selects."""

    def __init__(self, case, setup):
        torch.manual_seed(0)
        self.case, self.setup, self.benchmark = case, setup, case.build(setup)
        self.calls = {
            n: call for n, call in self.benchmark.providers.items() if setup.is_selected(n)
        }
        self.measurements = {name: Measurement() for name in self.calls}
        self.samples = {}  # Of the eager calls, by provider.

    def prepare(self):
        """Compile the providers by calling them, and compare their outputs."""
        outputs, checks = {}, self.benchmark.checks
        for name, call in list(self.calls.items()):
            with self._record_failure(name):
                if checks is None:
                    outputs[name] = self._call_with_limits(name, call)
                    continue
                if check := checks.get(name.removesuffix(" compiled")):
                    outputs[name] = self._call_with_limits(name, check)
                # Otherwise, on the CPU, the call that measures peak memory is the warm-up.
                if self.setup.device.type == "cuda" or self.case.is_long or is_compiled(name):
                    with self.benchmark.context():
                        self._call_with_limits(name, call)
        if MLKERNELS in outputs:
            actual = outputs.pop(MLKERNELS)
            for name, output in outputs.items():
                self.measurements[name].error = describe_mismatch(actual, output, self.setup.dtype)

    def measure(self, timer):
        """Return the `CaseResult`. `prepare` must have run."""
        with self.benchmark.context():
            for name, call in list(self.calls.items()) if self.benchmark.has_peak_memory else ():
                with self._record_failure(name):
                    peak_bytes = measure_peak_bytes(call, self.setup.device)
                    peak_bytes = max(0, peak_bytes - self.benchmark.gradient_bytes)
                    self.measurements[name].peak_bytes = peak_bytes
            self.samples = timer.measure_interleaved(self.calls)
            self._store_times(self.samples, "seconds", "speedup")
            if self.setup.device.type == "cuda":
                self._measure_graphs(timer)
        return CaseResult(self.case.work, self.case.label, self.measurements, self.case.sweep)

    def profile(self, providers):
        """Return the kernel profile of each of `providers` that can run."""
        with self.benchmark.context():
            return {n: profile_kernels(self.calls[n]) for n in providers if n in self.calls}

    def _measure_graphs(self, timer):
        def time_replays():
            self._store_times(timer.measure_interleaved(replays), "graph_seconds", "graph_speedup")

        replays, calls = {}, {}
        for name, call in self.calls.items():
            if self.measurements[name].seconds <= _MAX_SECONDS_FOR_GRAPH:
                self.measurements[name].host_seconds = timer.measure_host_seconds(call)
                calls[name] = call
        for name, call in calls.items():
            measurement = self.measurements[name]
            try:
                measurement.synchronizes = synchronizes(call)
                if not self.benchmark.is_capturable or measurement.synchronizes:
                    continue
                replays[name] = capture_graph(call).replay
                replays[name]()  # The first replay uploads the graph.
            except RuntimeError:  # A failed capture can leave the context unusable.
                measurement.graph_error = format_error()
                replays.pop(name, None)
                with suppress(RuntimeError):
                    time_replays()
                return
            if name == MLKERNELS:  # This time is kept if a baseline's capture fails.
                time_replays()
        if replays.keys() - {MLKERNELS}:
            time_replays()

    def _store_times(self, samples, seconds_attribute, speedup_attribute):
        times = {name: provider_samples.median for name, provider_samples in samples.items()}
        for name, seconds in times.items():
            setattr(self.measurements[name], seconds_attribute, seconds)
            if name != MLKERNELS and MLKERNELS in times:
                setattr(self.measurements[name], speedup_attribute, seconds / times[MLKERNELS])

    def _call_with_limits(self, name, call):
        is_limited = self.case.is_long and not (name.startswith(MLKERNELS) or is_compiled(name))
        limits = MAX_BASELINE_SECONDS, MAX_BASELINE_BYTES
        with ResourceLimitMode(*limits) if is_limited else nullcontext():
            return call()

    @contextmanager
    def _record_failure(self, name):
        try:
            yield
        except ResourceLimitExceeded as reason:
            self.measurements[name].skip_reason = str(reason)
            del self.calls[name]
        except Exception as error:
            if is_out_of_memory(error):
                raise  # Other workers may hold the memory, so the caller can retry.
            self.measurements[name].error = format_error()
            del self.calls[name]


def describe_mismatch(actual, expected, dtype):
    """Return how the tensors of mlkernels differ from a baseline's, or None if they agree."""
    tolerance = 1e-3 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    actual_shapes, expected_shapes = ([list(t.shape) for t in ts] for ts in (actual, expected))
    if actual_shapes != expected_shapes:
        return f"output shapes are {expected_shapes}, and those of {MLKERNELS} {actual_shapes}"
    for a, b in zip(actual, expected, strict=True):
        error, norm = (a.double() - b.to(a.device)).norm().item(), b.double().norm().item()
        if not error <= tolerance * norm:
            return f"output differs from that of {MLKERNELS} by {error:.3g} in a norm of {norm:.3g}"
    return None


def profile_kernels(call):
    """Return the name, launch count and microseconds of each kernel in `call()`, slowest first."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    rows = [(e.key[:80], e.count, round(e.device_time_total, 1)) for e in profiler.key_averages()]
    return sorted((row for row in rows if row[2]), key=lambda row: -row[2])


def format_error():
    """Return the end of the current exception's traceback."""
    return traceback.format_exc()[-1200:]
