"""Benchmark results, and their JSON file."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path

import torch

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
STORED_ACCURACY_PATH = RESULTS_DIRECTORY / "tradeoff.json"
FLOAT32, INT8 = "float32", "int8"
NO_LABELS = "Open-vocabulary, no labels"  # The head that is not trained.


@dataclass
class Measurement:
    """One provider on one case. A speedup is this provider's time over that of mlkernels."""

    seconds: float | None = None
    speedup: float | None = None
    peak_bytes: int | None = None
    host_seconds: float | None = None
    synchronizes: bool | None = None
    graph_seconds: float | None = None
    graph_speedup: float | None = None
    graph_error: str | None = None
    kernels: list | None = None  # The name, launch count and microseconds of each.
    skip_reason: str | None = None  # A resource limit or a timeout.
    error: str | None = None  # An exception, or an output that differs.


@dataclass
class CaseResult:
    """The measurements of one case, by provider."""

    work: str
    label: str
    measurements: dict[str, Measurement]
    sweep: tuple[str, int] | None = None

    def get(self, provider, attribute):
        """Return an attribute of a valid measurement of `provider`, or None."""
        measurement = self.measurements.get(provider)
        return getattr(measurement, attribute) if measurement and not measurement.error else None


@dataclass
class Cost:
    """The counted work of one call. `roofline_seconds` is a model of an H100."""

    work: str
    label: str
    launch_count: int
    non_matmul_bytes: int
    flops: int
    roofline_seconds: float


@dataclass
class Point:
    """One model of the tradeoff. Training time is CPU time, and excludes the backbone."""

    backbone: str
    head: str
    precision: str
    accuracy: float | None = None
    training_seconds: float | None = None
    training_bytes: int | None = None
    latency_seconds: float | None = None
    file_bytes: int | None = None

    @property
    def key(self):
        return self.backbone, self.head, self.precision

    @property
    def name(self):
        return f"{self.backbone}, {self.head}" + ", int8" * (self.precision == INT8)


@dataclass
class Results:
    """Everything that one command measured on one machine.

    Attributes:
        data: A description of the images behind the accuracy of `points`; empty if they have none.
        metric: The name of that accuracy.
        digits: The head, provider, mAP and seconds of each training run on the embedded digits.
        table_latencies: The latency in seconds, by stored accuracy table and row label.
    """

    machine: dict[str, str]
    command: str = ""
    cases: list[CaseResult] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    data: str = ""
    metric: str = ""
    digits: list[list] = field(default_factory=list)
    table_latencies: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def is_gpu(self):
        return "gpu" in self.machine

    @classmethod
    def start(cls, device, command, append_to=None):
        """Return empty results for this machine, or those in the file `append_to` if it exists."""
        machine = describe_machine(device)
        if append_to is None or not append_to.exists():
            return cls(machine, command)
        results = cls.load(append_to)
        if results.machine != machine:
            raise ValueError(f"{append_to} is from {results.machine}; this machine is {machine}")
        return results

    @classmethod
    def load(cls, path):
        """Read the JSON file at `path`."""
        results = cls(**json.loads(path.read_bytes()))
        results.cases = [CaseResult(**case) for case in results.cases]
        results.costs = [Cost(**cost) for cost in results.costs]
        results.points = [Point(**point) for point in results.points]
        for case in results.cases:
            case.measurements = {name: Measurement(**m) for name, m in case.measurements.items()}
        return results

    def save(self, path):
        """Write the JSON file atomically, one list item per line."""
        lines = []
        for key, value in asdict(self, dict_factory=_compact_fields).items():
            if isinstance(value, list) and value:
                lines.append(f'"{key}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]")
            else:
                lines.append(f'"{key}": {json.dumps(value)}')
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f".{path.name}.tmp")
        temp_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        temp_path.replace(path)

    def find(self, work, label):
        """Return the result of one case, or None."""
        return next((case for case in self.cases if (case.work, case.label) == (work, label)), None)

    def add(self, result):
        """Add a `CaseResult`. Its measurements replace earlier ones of the same providers."""
        if existing := self.find(result.work, result.label):
            existing.measurements |= result.measurements
        else:
            self.cases.append(result)

    def add_point(self, point):
        """Add a `Point`. Its values replace earlier ones of the same model."""
        if existing := next((p for p in self.points if p.key == point.key), None):
            vars(existing).update({k: v for k, v in vars(point).items() if v is not None})
        else:
            self.points.append(point)

    def get_errors(self):
        """Return a description of each measurement that failed."""
        return [
            f"{case.work}: {case.label}, {provider}: {measurement.error}"
            for case in self.cases
            for provider, measurement in case.measurements.items()
            if measurement.error
        ]


def describe_machine(device):
    """Return the hardware and the library versions."""
    machine = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    machine["cpu"] = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    if device.type != "cuda":
        machine["threads"] = str(torch.get_num_threads())
    machine["Python"] = platform.python_version()
    for package in ("torch", "triton", "timm", "transformers"):
        try:
            machine[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return machine


def _compact_fields(items):
    """Omit missing values, and round floats to four significant digits."""
    return {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in items if v is not None}
