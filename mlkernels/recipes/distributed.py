"""Helpers for running under torchrun. In a single process they communicate nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist

from mlkernels.recipes.errors import InputError


def is_distributed() -> bool:
    """Return whether a default process group exists."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank, or 0 without a process group."""
    return dist.get_rank() if is_distributed() else 0


def get_world_size() -> int:
    """Return the number of processes, or 1 without a process group."""
    return dist.get_world_size() if is_distributed() else 1


def get_shard(count: int) -> range:
    """Return this rank's contiguous range of the indices from 0 to `count`."""
    rank, world_size = get_rank(), get_world_size()
    return range(count * rank // world_size, count * (rank + 1) // world_size)


def all_gather[T](value: T) -> list[T]:
    """Return every rank's picklable `value`, in rank order. Blocks until all ranks call it."""
    if not is_distributed():
        return [value]
    values: list[T | None] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return cast(list[T], values)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank."""
    return cast(T, all_gather(function() if get_rank() == 0 else None)[0])


def get_default_device() -> torch.device:
    """Return this process's accelerator if there is one, and otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator or torch.device("cpu")


def parse_device(name: str | None) -> torch.device:
    """Return the available device called `name`, or the default one for None."""
    default_device = get_default_device()
    if name is None:
        return default_device
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"--device must be cpu, cuda, cuda:N or mps, got {name}") from error
    if device.type != "cpu" and (
        device.type != default_device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise InputError(f"--device {name} is not available on this machine")
    return device


def create_autocast(device: torch.device) -> torch.autocast:
    """Return the autocast of training and prediction: bfloat16 on a GPU that supports it."""
    use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=use_bf16)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the process group for `device` if torchrun started this process."""
    if is_distributed() or not (dist.is_available() and dist.is_torchelastic_launched()):
        yield
        return
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield
    finally:
        dist.destroy_process_group()
