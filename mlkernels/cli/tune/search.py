"""The search for each workload's fastest correct kernel configurations and backend."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mlkernels import ops
from mlkernels.backends import selection, tuning, use_backend
from mlkernels.backends.device import is_out_of_memory
from mlkernels.backends.tuning_table import BackendEntry, ConfigEntry, Entry, get_precision
from mlkernels.cli._accuracy import compute_relative_error, compute_results, get_tolerance
from mlkernels.cli.tune.timing import Timer
from mlkernels.cli.tune.workloads import Workload

# The default is kept unless an alternative takes less than this fraction of its time.
_MAX_CONFIG_TIME_RATIO, _MAX_BACKEND_TIME_RATIO = 0.98, 0.9
_TRAINING_DROPOUT_P = 0.1


class Problem:
    """A workload on one device and dtype: its timed step, and its comparison with the reference."""

    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype) -> None:
        self.workload, self.device = workload, device
        self.sample = workload.build_sample(device, dtype)
        self._training_sample = self.sample.with_dropout(_TRAINING_DROPOUT_P)
        self._op, self._inputs = getattr(ops, workload.op), self.sample.inputs
        self.expected: list[Tensor] = []
        self.tolerance = get_tolerance(device, dtype)

    def run_step(self) -> None:
        """Run inference and a training step.

        Both use one backend: reentrant checkpointing runs a forward pass with and without
        gradients, and must draw the same dropout mask.
        """
        with torch.no_grad():
            self.sample(self._op)
        output = self._training_sample(self._op)
        if output.requires_grad:
            torch.autograd.grad(output, self._inputs, output.detach())

    def compute_results(self, backend: str) -> list[Tensor]:
        """Return the output and the gradients without dropout."""
        return compute_results(self.workload.op, self.sample, backend)

    def compute_reference(self) -> None:
        """Compute the float64 results, and allow at least twice the torch backend's error."""
        self.expected = compute_results(self.workload.op, self.sample, "torch", torch.float64)
        torch_error = compute_relative_error(self.compute_results("torch"), self.expected)
        self.tolerance = max(self.tolerance, 2 * torch_error)

    def get_error(self, backend: str) -> str | None:
        """Return how `backend` fails, or None if it runs and agrees with the reference."""
        try:
            error = compute_relative_error(self.compute_results(backend), self.expected)
            with use_backend(backend):
                self.run_step()
        except Exception as exception:
            if is_out_of_memory(exception):  # No fault of the backend, which must stay selectable.
                raise
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # It raises if the context is lost, which ends the run.
            return f"{type(exception).__name__}: {str(exception)[-200:]}"
        if error <= self.tolerance:
            return None
        return f"relative error {error:.1e} exceeds {self.tolerance:.1e}"


@dataclass
class Tuner:
    """Collects the entries of a tuning table, one workload at a time."""

    device: torch.device
    timer: Timer
    use_cuda: bool = True
    backends: list[BackendEntry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    _configs: list[ConfigEntry] = field(default_factory=list)
    _failed_configs: list[tuple[str, dict[str, int]]] = field(default_factory=list)

    def get_configs(self) -> list[ConfigEntry]:
        """Return the fastest configurations, except those that failed at another size."""
        return [e for e in self._configs if (e.name, e.config) not in self._failed_configs]

    def is_candidate(self, op: str, backend: str, dtype: torch.dtype) -> bool:
        """Whether to measure the kernel backend `backend`. The query may build the extension."""
        return (
            backend in selection.OP_REGISTRY[op].backends
            and (self.use_cuda or backend != "cuda")
            and not selection.lacks_tensor_cores(op, backend, self.device, dtype)
            and not selection.get_unsupported_reason(backend, self.device, dtype)
        )

    def tune(self, workload: Workload, dtype: torch.dtype) -> str:
        """Add the entries of `workload` in `dtype`, and return a one-line summary."""
        title = f"{workload.op} {list(workload.sizes)} {get_precision(self.device, dtype)}"
        priority = selection.get_backend_priority(workload.op, self.device)
        backends = [name for name in priority if self.is_candidate(workload.op, name, dtype)]
        if not backends:
            return f"{title}: only torch applies"
        try:
            return f"{title}: {self._tune(Problem(workload, self.device, dtype), backends, title)}"
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return f"{title}: skipped, out of GPU memory"

    def _tune(self, problem: Problem, backends: list[str], title: str) -> str:
        problem.compute_reference()
        with tuning.force_candidates({}), tuning.record_lookups() as lookups:
            errors = {name: error for name in backends if (error := problem.get_error(name))}
        self.failures += [f"{title} on {name}: {error}" for name, error in errors.items()]
        backends = [name for name in (*backends, "torch") if name not in errors]
        indices: dict[Entry, int] = {}
        for kernel, candidates in lookups.kernels.items() if "triton" in backends else ():
            indices[kernel] = self._find_fastest_candidate(problem, indices, kernel, candidates)
            config = tuning.config_to_dict(candidates[indices[kernel]])
            self._configs.append(ConfigEntry(kernel.name, kernel.precision, kernel.sizes, config))

        # A backend that synchronizes is never ranked: it would break CUDA graph capture.
        costs = {}
        for name in backends:
            with tuning.force_candidates(indices), use_backend(name):
                if timing := self.timer(problem.run_step):
                    costs[name] = sum(timing) + problem.workload.get_penalty_seconds(name)
        if backends[0] not in costs:  # Without the default's time, the default order stays.
            costs = {}
        ranking = sorted(
            costs, key=lambda n: costs[n] * (_MAX_BACKEND_TIME_RATIO if n == backends[0] else 1)
        )
        microseconds = {name: round(1e6 * costs[name], 1) for name in ranking}
        op = next(entry for entry in lookups.ops if entry.name == problem.workload.op)
        self.backends.append(
            BackendEntry(op.name, op.precision, op.sizes, ranking, microseconds, errors)
        )
        summary = ", ".join(f"{name} {cost:.0f} µs" for name, cost in microseconds.items())
        return summary + (f"; candidates {list(indices.values())}" if indices else "")

    def _find_fastest_candidate(
        self,
        problem: Problem,
        indices: dict[Entry, int],
        kernel: Entry,
        candidates: tuple[Any, ...],
    ) -> int:
        """Vary one kernel's configuration. Only device time depends on it."""
        if len(candidates) == 1:
            return 0
        seconds = [math.inf] * len(candidates)
        for index, candidate in enumerate(candidates):
            with tuning.force_candidates(indices | {kernel: index}), use_backend("triton"):
                if index and (error := problem.get_error("triton")):
                    self._failed_configs.append((kernel.name, tuning.config_to_dict(candidate)))
                    self.failures.append(f"{kernel.name} {list(kernel.sizes)} {candidate}: {error}")
                elif timing := self.timer(problem.run_step):
                    seconds[index] = timing.device_seconds
        seconds[0] *= _MAX_CONFIG_TIME_RATIO
        return seconds.index(min(seconds))
