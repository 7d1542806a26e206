"""Worker processes that share one GPU, so that kernels compile in parallel."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch


def get_default_worker_count(device: torch.device) -> int:
    """One for each core, and at most one for each 3 GiB of free GPU memory."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(core_count, 16, torch.cuda.mem_get_info(device)[0] // (3 * 2**30)))


def create_worker_pool(device: torch.device, worker_count: int) -> ProcessPoolExecutor:
    """Return a pool whose workers use `device` and this process's TF32 setting."""
    context = multiprocessing.get_context("spawn")
    settings = device, torch.backends.cuda.matmul.fp32_precision
    return ProcessPoolExecutor(worker_count, context, _initialize_worker, settings)


def _initialize_worker(device: torch.device, fp32_precision: str) -> None:
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = fp32_precision
    if device.type == "cuda":
        torch.cuda.set_device(device)
