"""Check and time each backend and kernel configuration on this GPU, and write a tuning table."""

import sys
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch
from tqdm.auto import tqdm

from mlkernels.backends import tuning
from mlkernels.backends.device import get_device_properties
from mlkernels.backends.tuning_table import TuningTable, get_user_table_path, get_versions
from mlkernels.cli import print_error
from mlkernels.cli._accuracy import get_native_dtypes
from mlkernels.cli._workers import get_default_worker_count
from mlkernels.cli.tune.precompile import precompile
from mlkernels.cli.tune.search import Tuner
from mlkernels.cli.tune.timing import measure_on_gpu
from mlkernels.cli.tune.workloads import WORKLOADS


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="write here instead of to the user's table")
    add("--device", type=int, default=0, metavar="INDEX", help="the GPU (default: 0)")
    add("--tf32", action="store_true", help="tune float32 with TF32 matmuls enabled")
    add("--skip-cuda", action="store_true", help="do not build and time the CUDA C++ kernels")
    add("--workers", type=int, metavar="N", help="compile in N processes (default: one per core)")


def run(arguments: Namespace) -> int:
    """Tune, and write the table. Return the exit status: 1 if a kernel failed, 2 on bad input."""
    if error := _get_argument_error(arguments):
        print_error(error)
        return 2
    device = torch.device("cuda", arguments.device)
    gpu = get_device_properties(device).name
    path = arguments.output or get_user_table_path(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()  # Fail now if the table cannot be written.

    torch.cuda.set_device(device)
    if arguments.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    half_dtype = get_native_dtypes(device)[-1]
    jobs = [(w, half_dtype) for w in WORKLOADS if not w.is_float32_only]
    jobs += [(w, torch.float32) for w in WORKLOADS]
    tuner = Tuner(device, measure_on_gpu, use_cuda=not arguments.skip_cuda)
    precompile(tuner, jobs, arguments.workers or get_default_worker_count(device))
    for workload, dtype in tqdm(jobs, "Timing", leave=False):
        tqdm.write(tuner.tune(workload, dtype))

    TuningTable(gpu, get_versions(), tuner.backends, tuner.get_configs()).save(path)
    tuning.reload_table()
    print(f"Wrote {path}")
    for failure in tuner.failures:
        print(f"FAILED, and not selected: {failure}", file=sys.stderr)
    return int(bool(tuner.failures))


def _get_argument_error(arguments: Namespace) -> str | None:
    if arguments.workers is not None and arguments.workers < 1:
        return f"--workers must be at least 1, got {arguments.workers}"
    if arguments.output and arguments.output.is_dir():
        return f"--output must be a file, and {arguments.output} is a directory"
    if not torch.cuda.is_available():
        return "tune needs a GPU, and torch sees none; on the CPU there is nothing to tune"
    if not 0 <= arguments.device < torch.cuda.device_count():
        return f"--device must be from 0 to {torch.cuda.device_count() - 1}, got {arguments.device}"
    return None
