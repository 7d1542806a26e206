"""Tuning tables: their contents and their JSON files."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

import torch

from mlkernels.backends.triton import allows_tf32

TUNING_DIR_ENV_VAR = "MLKERNELS_TUNING_DIR"
FORMAT_VERSION = 1
MAX_SIZE_RATIO = 4  # An entry applies where each size is within this factor of the measured one.


@dataclass(frozen=True)
class Entry:
    """The problem that a measurement was taken on."""

    name: str  # Of an op or a kernel.
    precision: str  # See `get_precision`.
    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", tuple(map(int, self.sizes)))


@dataclass(frozen=True)
class ConfigEntry(Entry):
    """A kernel's fastest configuration, as field names and values."""

    config: dict[str, int]


@dataclass(frozen=True)
class BackendEntry(Entry):
    """An op's backends: those that are eligible, best first, and those that gave wrong results."""

    ranking: list[str]
    microseconds: dict[str, float]
    errors: dict[str, str]


@dataclass
class TuningTable:
    """The result of `mlkernels tune` on one GPU model."""

    gpu: str
    versions: dict[str, str]
    backends: list[BackendEntry] = field(default_factory=list)
    configs: list[ConfigEntry] = field(default_factory=list)
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the table at `path`. Raises `ValueError` if the file is not a valid table."""
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT_VERSION:
                raise ValueError(f"format={data['format']}, expected {FORMAT_VERSION}")
            backends = [BackendEntry(**entry) for entry in data["backends"]]
            configs = [ConfigEntry(**entry) for entry in data["configs"]]
            return cls(data["gpu"], data["versions"], backends, configs, path)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid tuning table: {error!r}") from error

    def save(self, path: Path) -> None:
        """Write the table to `path` atomically, one entry per line."""
        header = {"format": FORMAT_VERSION, "gpu": self.gpu, "versions": self.versions}
        lines = [f'"{key}": {json.dumps(value)}' for key, value in header.items()]
        for key, entries in (("backends", self.backends), ("configs", self.configs)):
            rows = ",\n".join(f"  {json.dumps(asdict(entry))}" for entry in entries)
            lines.append(f'"{key}": [\n{rows}\n]')
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f".{path.name}.{os.getpid()}")
        temp_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        temp_path.replace(path)


def get_precision(device: torch.device, dtype: torch.dtype) -> str:
    """Return "half" (float16 and bfloat16, which run equally fast), "tf32" or "float32"."""
    if dtype.itemsize == 2:
        return "half"
    return "tf32" if allows_tf32(device) else "float32"


def find_nearest_entry[E: Entry](entries: Iterable[E], problem: Entry) -> E | None:
    """Return the entry whose sizes are nearest to `problem`'s on a logarithmic scale.

    A problem without sizes gets the first entry of its name, which is the most typical size.
    """
    nearest, min_distance = None, math.inf
    for entry in entries:
        if (entry.name, entry.precision) != (problem.name, problem.precision):
            continue
        if not problem.sizes:
            return entry
        if len(entry.sizes) != len(problem.sizes):
            continue
        pairs = zip(entry.sizes, problem.sizes, strict=True)
        distances = [abs(math.log2(max(a, 1) / max(b, 1))) for a, b in pairs]
        if max(distances) <= math.log2(MAX_SIZE_RATIO) and sum(distances) < min_distance:
            nearest, min_distance = entry, sum(distances)
    return nearest


def get_versions() -> dict[str, str]:
    """Return the versions of the packages that a measurement depends on."""
    versions = {"torch": str(torch.__version__)}
    for name, distribution in (("triton", "triton"), ("mlkernels", "mlkernels-heads")):
        try:
            versions[name] = metadata.version(distribution)
        except metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def get_user_table_path(gpu: str) -> Path:
    """Return the path of the user's table for the GPU model `gpu` and the installed versions."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    directory = os.environ.get(TUNING_DIR_ENV_VAR) or Path(cache_home, "mlkernels")
    key = "-".join([gpu, *(name + version for name, version in get_versions().items())])
    return Path(directory, re.sub(r"[^a-z0-9.]+", "-", key.lower()) + ".json")


@cache
def load_table(gpu: str) -> TuningTable | None:
    """Return the user's table for the GPU model `gpu`, or None."""
    try:
        return TuningTable.load(get_user_table_path(gpu)) if gpu else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        warnings.warn(f"{error}; it is ignored. Run `mlkernels tune` again.", stacklevel=2)
        return None
