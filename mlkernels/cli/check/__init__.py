"""Print versions and backends, and compare every op and head with float64 on this device."""

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import groupby
from typing import NamedTuple

import torch

from mlkernels.backends import explain, selection
from mlkernels.cli import print_error
from mlkernels.cli._accuracy import (
    TOLERANCES,
    compute_relative_error,
    compute_results,
    get_native_dtypes,
    get_tolerance,
)
from mlkernels.cli._workers import create_worker_pool, get_default_worker_count
from mlkernels.cli.check import heads
from mlkernels.cli.check.models import MODEL_BUILDERS
from mlkernels.ops.samples import build_sample

_PACKAGES = ("mlkernels-heads", "torch", "triton", "timm", "torchvision", "numpy")

# Sizes that span several blocks and end in a partial one.
_SAMPLE_OPTIONS: dict[str, dict[str, object]] = {
    "add_layer_norm": {"G": 7, "D": 330, "residual": 1},
    "asymmetric_loss": {"B": 5, "N": 1500, "labels": "bool", "reduction": "batchmean"},
    "attention_rollout": {"B": 1, "L": 3, "T": 70, "d": 64, "residual": 0.5},
    "expert_aggregate": {"B": 70, "N": 200, "D": 96},
    "expert_loss": {"B": 9, "N": 1500},
    "group_linear": {"B": 70, "N": 100, "D": 96},
    "linear_assignment": {"Q": 20, "M": 33, "ragged": False, "has_planted_optimum": False},
    "matching_cost": {"Q": 40, "C": 91},
    "query_attention": {"G": 70, "S": 70, "H": 1, "d": 96, "masked": True},
    "relu_dropout": {"B": 13, "D": 999},
    "set_loss": {"Q": 40, "C": 91},
}


class Check(NamedTuple):
    """One cell of the report. `measure(device, dtype)` returns a relative error."""

    row: str
    measure: Callable[[torch.device, torch.dtype], float]
    dtype: torch.dtype
    tolerance: float
    backend: str = "torch"  # The backend that it requires.


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.add_argument(
        "--workers", type=int, metavar="N", help="use N processes (default: one per core on a GPU)"
    )


def run(arguments: Namespace) -> int:
    """Print the report. Return the exit status: 1 if any result is wrong, 2 on bad input."""
    device, worker_count = torch.device("cpu"), arguments.workers
    if worker_count is not None and worker_count < 1:
        print_error(f"--workers must be at least 1, got {worker_count}")
        return 2
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        worker_count = worker_count or get_default_worker_count(device)
    print(_describe_versions(device), explain(device), sep="\n\n")
    print("\nLargest relative error of values and gradients, against float64:", flush=True)
    checks, failure_count = list_checks(device), 0
    is_parallel = worker_count not in (None, 1)
    pool = create_worker_pool(device, worker_count) if is_parallel else None
    try:
        outcomes = (pool.map if pool else map)(partial(run_check, device), checks)
        for row, pairs in groupby(zip(checks, outcomes, strict=True), lambda pair: pair[0].row):
            cells = [outcome for _, outcome in pairs]
            failure_count += sum("FAILED" in cell for cell in cells)
            print(f"  {row:<25}  {', '.join(dict.fromkeys(cells))}", flush=True)
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)
    print(f"\n{failure_count} FAILED" if failure_count else "\nAll checks that can run here pass.")
    return int(failure_count > 0)


def list_checks(device: torch.device) -> list[Check]:
    """Return the checks: heads first, which take longest, and last those that need a build."""
    checks, dtypes = [], get_native_dtypes(device)
    head_rows: list[tuple[str, Callable[..., float], str]] = [
        ("FusedMLDecoder, dropout", heads.measure_dropout_error, "triton"),
        *((name, partial(heads.measure_step_error, name), "torch") for name in MODEL_BUILDERS),
        ("NaN propagation", heads.measure_nan_propagation, "torch"),
    ]
    for row, measure, backend in head_rows:
        checks += [Check(row, measure, d, heads.get_tolerance(device, d), backend) for d in dtypes]
    for backend in ("torch", "triton", "cuda"):
        # In half precision the torch backend rounds after each operator, so it is less exact.
        dtypes = [torch.float32] if backend == "torch" else list(TOLERANCES)
        for op, spec in sorted(selection.OP_REGISTRY.items()):
            if backend in ("torch", *spec.backends):
                row, measure = f"{op:<18} {backend}", partial(_measure_op_error, op, backend)
                checks += [
                    Check(row, measure, d, get_tolerance(device, d), backend) for d in dtypes
                ]
    return checks


def run_check(device: torch.device, check: Check) -> str:
    """Return the text of `check`'s cell, which contains "FAILED" if it fails."""
    _, measure, dtype, tolerance, backend = check
    if backend != "torch" and (reason := selection.get_unsupported_reason(backend, device, dtype)):
        return f"not run: {reason}"
    name = str(dtype).removeprefix("torch.")
    try:
        relative_error = measure(device, dtype)
    except Exception as error:  # A bug report needs the other results too.
        return f"{name} FAILED with {error!r}"
    verdict = "" if relative_error <= tolerance else f" FAILED (limit {tolerance:.1e})"
    return f"{name} {relative_error:.0e}{verdict}"


def _measure_op_error(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    sample = build_sample(op, device, dtype, **_SAMPLE_OPTIONS.get(op, {})).with_requires_grad()
    expected = compute_results(op, sample, "torch", torch.float64)
    return compute_relative_error(compute_results(op, sample, backend), expected)


def _describe_versions(device: torch.device) -> str:
    installed = {package.name: package.version for package in metadata.distributions()}
    lines = [f"Python {platform.python_version()} on {platform.platform()}"]
    lines += [f"{name} {installed.get(name, 'is not installed')}" for name in _PACKAGES]
    if device.type != "cuda":
        return "\n".join([*lines, "No GPU"])
    major, minor = torch.cuda.get_device_capability()
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return "\n".join([*lines, f"{torch.cuda.get_device_name()} ({major}.{minor}), {toolkit}"])
