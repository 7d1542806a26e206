"""Lookup of kernel configurations and backend rankings in the tuning tables."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from mlkernels.backends.device import get_device_properties
from mlkernels.backends.tuning_table import (
    BackendEntry,
    Entry,
    TuningTable,
    find_nearest_entry,
    get_precision,
    load_table,
)


@dataclass
class Lookups:
    """The problems that were looked up inside `record_lookups`."""

    kernels: dict[Entry, tuple[Any, ...]] = field(default_factory=dict)  # With their candidates.
    ops: list[Entry] = field(default_factory=list)


@dataclass
class TuningState:
    """`generation` is part of the keys of cached plans and selections; a change increments it."""

    generation: int = 0
    forced_candidates: int | dict[Entry, int] | None = None
    lookups: Lookups | None = None


state = TuningState()


def select_config[Config: tuple[int, ...]](
    kernel_name: str, x: Any, sizes: tuple[int, ...], candidates: Sequence[Config]
) -> Config:
    """Return the configuration of `kernel_name` for `sizes`, and `x`'s device and dtype.

    Args:
        kernel_name: The kernel's name in the tuning tables.
        x: A tensor or `TensorSpec`.
        sizes: The problem sizes, always the same number for one kernel.
        candidates: Named tuples of integers, all valid for these sizes; the first is the default.
    """
    problem = Entry(kernel_name, get_precision(x.device, x.dtype), sizes)
    if state.lookups is not None:
        state.lookups.kernels[problem] = tuple(candidates)
    if (forced := state.forced_candidates) is not None:
        index = forced if isinstance(forced, int) else forced.get(problem, 0)
        return candidates[min(index, len(candidates) - 1)]
    if (table := get_table(x.device)) and (entry := find_nearest_entry(table.configs, problem)):
        matches = (config for config in candidates if config_to_dict(config) == entry.config)
        return next(matches, candidates[0])
    return candidates[0]


def config_to_dict(config: Any) -> dict[str, int]:
    """Return a named tuple's fields, as a table stores them."""
    return dict(config._asdict())


def get_table(device: torch.device) -> TuningTable | None:
    """Return the user's tuning table for `device`, or None."""
    return load_table(get_device_properties(device).name)


def find_backend_entry(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]
) -> BackendEntry | None:
    """Return the measurement of `op` that is nearest to `sizes`, or None."""
    table = get_table(device)
    problem = Entry(op, get_precision(device, dtype), sizes)
    return find_nearest_entry(table.backends, problem) if table else None


def get_backend_error(
    op: str, backend: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Return how `backend` failed in `mlkernels tune` at any size of `op`, or None."""
    key, table = (op, get_precision(device, dtype)), get_table(device)
    entries = [e for e in table.backends if (e.name, e.precision) == key] if table else []
    return next((entry.errors[backend] for entry in entries if backend in entry.errors), None)


def record_op_lookup(
    op: str, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]
) -> None:
    """Add a backend selection to the active `record_lookups` block, if there is one."""
    if state.lookups is not None:
        state.lookups.ops.append(Entry(op, get_precision(device, dtype), sizes))


def reload_table() -> None:
    """Read the table from disk again at its next use."""
    load_table.cache_clear()
    state.generation += 1


@contextmanager
def record_lookups() -> Iterator[Lookups]:
    """Yield the kernels, candidates and ops that the calls in the block look up."""
    lookups = Lookups()
    with _set_state("lookups", lookups):
        yield lookups


@contextmanager
def force_candidates(indices: int | dict[Entry, int]) -> Iterator[None]:
    """Ignore the table's configurations in the block, in the whole process.

    Args:
        indices: One candidate index for all kernels, clamped to each kernel's last candidate; or
            an index for each key of `Lookups.kernels`, where a missing key takes the default.
    """
    with _set_state("forced_candidates", indices):
        yield


@contextmanager
def _set_state(name: str, value: object) -> Iterator[None]:
    previous = getattr(state, name)
    setattr(state, name, value)
    state.generation += 1
    try:
        yield
    finally:
        setattr(state, name, previous)
        state.generation += 1
